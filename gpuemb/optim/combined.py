"""Several optimizers as one."""

import sys
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch

from gpuemb.optim.base import hooked_on_demand, run_closure

_NOT_BY_NAME = (
    "get_state_dict, set_state_dict and their optimizer forms cannot describe a Combined. Give the objects themselves "
    'to torch.distributed.checkpoint: state = {"model": model, "optimizer": optimizer}; dcp.save(state, ...); '
    "dcp.load(state, ..., planner=gpuemb.distributed.checkpoint.LoadPlanner())"
)


class Combined(torch.optim.Optimizer):
    """Steps each optimizer in turn. `param_groups` lists their own groups, so one scheduler drives them all."""

    steps_tables = True

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        if not optimizers or not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            raise TypeError(f"Combined takes one or more optimizers, got {optimizers!r}")
        # The base constructor refuses a parameter in two groups, and a table's proxy usually is.
        self.__setstate__({"optimizers": optimizers})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizers: tuple[torch.optim.Optimizer, ...] = state["optimizers"]
        # Schedulers that cycle momentum look here, and then set it in every group.
        super().__setstate__({"defaults": dict(ChainMap(*(one.defaults for one in self.optimizers)))})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> ChainMap[torch.Tensor, Any]:  # type: ignore[override]
        # Those helpers read this first, and have no hook. They would then give each group its parameters' last
        # group's settings, which is wrong where a proxy is in two.
        if sys._getframe(1).f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            raise TypeError(_NOT_BY_NAME)
        return ChainMap(*(optimizer.state for optimizer in self.optimizers if optimizer.state))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("add the group to one of Combined.optimizers")

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["optimizers"]
        if len(saved) != len(self.optimizers):
            raise ValueError(f"the state is that of {len(saved)} optimizers, not {len(self.optimizers)}")
        for optimizer, state in zip(self.optimizers, saved, strict=True):
            optimizer.load_state_dict(state)
