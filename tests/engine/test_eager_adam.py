import torch

import gpuemb
from gpuemb.optim import eager


def test_it_goes_on_from_a_snapshot_of_torchs_adam_with_the_same_numbers(tmp_path):
    def trainee(kind):
        model = torch.nn.Sequential(gpuemb.Embedding(4), torch.nn.Linear(4, 2))
        return model, gpuemb.optim.Combined(gpuemb.optim.SGD(model, lr=0.1), kind(model[1].parameters(), fused=True))

    def train(model, optimizer):
        for step in range(3):
            model(torch.arange(step, 5)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    theirs, ours = trainee(torch.optim.Adam), trainee(eager.Adam)
    train(*theirs)
    gpuemb.save(tmp_path, theirs[0], optimizers=[theirs[1]])
    gpuemb.load(tmp_path, ours[0], optimizers=[ours[1]])
    for pair in (theirs, ours):
        train(*pair)
    assert torch.equal(ours[0][1].weight, theirs[0][1].weight)
