"""torch's optimizers without their guards against torch.compile, whose first use imports it: over a second."""

import inspect

import torch


class EagerOptimizer(torch.optim.Optimizer):
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)


class Adam(torch.optim.Adam, EagerOptimizer):
    """For dense weights. It has the name of torch's, which snapshots record."""

    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))
