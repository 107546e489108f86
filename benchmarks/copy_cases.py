"""Cases for benchmarks.corners that go over a whole table: copies and conversions."""

import copy
from collections.abc import Callable
from typing import Any

import torch

import gpuemb
from benchmarks.timing import Calls
from benchmarks.workloads import raw_ids

DIM = 48
OPERATIONS = ("state_dict", "load_state_dict", "deepcopy", "convert", "to_torch", "to")


def copy_calls(operation: str, rows: int, device: torch.device) -> Calls:
    """torch's table has each row's id beside it. Where ours come out in order of id, so do torch's."""
    ids, weight = raw_ids(torch.arange(rows, device=device)), torch.randn(rows, DIM, device=device)
    ours, theirs = gpuemb.Embedding.from_pretrained(weight, ids=ids), torch.nn.Embedding.from_pretrained(weight)
    plain = torch.nn.Embedding.from_pretrained(weight)
    theirs.register_buffer("ids", ids)

    def sorted_rows() -> tuple[torch.Tensor, torch.Tensor]:
        ordered, order = ids.sort()
        return ordered, weight.index_select(0, order)

    our_state, their_state = ours.state_dict(), copy.deepcopy(theirs.state_dict())
    assert torch.equal(our_state["weights"], sorted_rows()[1].cpu())
    pairs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "state_dict": (ours.state_dict, lambda: [part.cpu() for part in sorted_rows()]),
        # A load replaces the table, whose size it cannot know beforehand, so torch's takes new memory too.
        "load_state_dict": (
            lambda: ours.load_state_dict(our_state),
            lambda: theirs.to_empty(device=device).load_state_dict(their_state),
        ),
        "deepcopy": (lambda: copy.deepcopy(ours), lambda: copy.deepcopy(theirs)),
        "convert": (lambda: gpuemb.convert(plain), lambda: copy.deepcopy(plain)),
        "to_torch": (lambda: gpuemb.to_torch(ours), lambda: torch.nn.Embedding.from_pretrained(sorted_rows()[1])),
        "to": (lambda: ours.to(device), lambda: theirs.to(device)),
    }
    our_call, their_call = pairs[operation]
    return lambda _: our_call(), lambda _: their_call()
