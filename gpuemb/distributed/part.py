"""Keeps one rank's state_dict from being saved as if it were the whole model."""

import math
import re
import traceback
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from gpuemb.nn.state import PROGRESS

_SHARE = re.compile(rf"shard_\d+_of_(\d+)\.{PROGRESS}\Z")


class PartOfAModel(torch.Tensor):
    """Each sharded module's state_dict has one such tensor, which refuses to be saved without the other ranks'.

    Its copies, casts and slices are of this class too. torch.distributed.checkpoint, which writes every rank's part,
    asks for the plain tensor.
    """

    def __get_tensor_shard__(self, index: Any = None) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        """The checkpoint asks before it writes. It would call a save by only some of the ranks complete."""
        from torch.distributed.checkpoint.planner_helpers import _create_write_items

        share, savers = _SHARE.search(key), _ranks_in_this_save()
        if savers < (int(share[1]) if share else 2):
            self._refuse()
        return _create_write_items(key, self.__get_tensor_shard__())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "this state_dict() of a sharded model holds only one rank's rows, so saving it would lose the others. "
            "On all ranks, call gpuemb.save or torch.distributed.checkpoint.save, or gather the rows with "
            "gpuemb.distributed.checkpoint.full_state_dict(model); in Lightning, do that in on_save_checkpoint."
        )

    # What pickle and torch.save, numpy and safetensors each call first.
    __reduce_ex__ = numpy = is_contiguous = _refuse


def _ranks_in_this_save() -> float:
    """torch tells neither tensors nor planners about `no_dist` and `process_group`, so this searches the stack."""
    from torch.distributed.checkpoint.utils import _DistWrapper

    values = (value for frame, _ in traceback.walk_stack(None) for value in frame.f_locals.values())
    return next((value.get_world_size() for value in values if type(value) is _DistWrapper), math.inf)


# An asynchronous checkpoint may hand its part to another process.
ForkingPickler.register(PartOfAModel, lambda part: part.__get_tensor_shard__().__reduce_ex__(2))
