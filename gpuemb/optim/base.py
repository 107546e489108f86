"""What the row optimizers share. Their state lives beside the rows, and is saved with the model."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gpuemb.nn.gradient import GradientQueue
from gpuemb.optim.eager import EagerOptimizer
from gpuemb.table.group import TableGroup

Params = torch.nn.Module | Iterable[torch.nn.Module | torch.Tensor | dict[str, Any]]


def _proxies(items: Any) -> list[torch.Tensor]:
    """The proxy parameters among modules and parameters, each once."""
    items = [items] if isinstance(items, torch.nn.Module | torch.Tensor) else items
    parameters = (one for item in items for one in (item.parameters() if isinstance(item, torch.nn.Module) else [item]))
    return list({id(one): one for one in parameters if hasattr(one, "gpuemb_queue")}.values())


def hooked_on_demand(step: Callable[..., Any]) -> Callable[..., Any]:
    """torch wraps each step for hooks and the profiler, at a tenth of a small step's time. Skip that if unused."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        # One of each global hook is gpuemb's, and is for other optimizers.
        global_hooks = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 2
        is_watched = own_hooks or global_hooks or torch.autograd._profiler_enabled()
        return (hooked if is_watched else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose


class RowOptimizer(EagerOptimizer):
    rule: ClassVar[str]
    steps_tables = True

    def __init__(self, params: Params, **defaults: Any) -> None:
        items = [params] if isinstance(params, torch.nn.Module | dict) else list(params)
        groups: list[Any] = items if items and isinstance(items[0], dict) else [{"params": items}]
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        proxies = _proxies(param_group["params"])
        if not proxies:
            raise ValueError(f"gpuemb.optim.{type(self).__name__} found no gpuemb table in what it was given")
        group = {**self.defaults, **param_group, "params": proxies}
        for name in self.defaults:
            is_valid = all(0 <= beta < 1 for beta in group[name]) if name == "betas" else group[name] >= 0
            if not is_valid:
                raise ValueError(
                    f"{name} must be {'in [0, 1)' if name == 'betas' else '0 or more'}, got {group[name]!r}"
                )
        super().add_param_group(group)
        for _, _, queue in self.queues():
            queue.has_optimizer = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            for proxy in group["params"]:
                if queue := getattr(proxy, "gpuemb_queue", None):
                    queue.has_optimizer = True

    def queues(self) -> list[tuple[dict[str, Any], torch.Tensor, GradientQueue]]:
        return [(group, proxy, proxy.gpuemb_queue) for group in self.param_groups for proxy in group["params"]]

    @classmethod
    def settings(cls, options: dict[str, Any], step: int) -> dict[str, float]:
        """The fields of `abi.Moment` for a table's step number `step`, from 1."""
        return {"lr": float(options["lr"]), "weight_decay": options["weight_decay"]}

    @classmethod
    def next_settings(cls, options: dict[str, Any], tables: TableGroup) -> dict[str, float]:
        return cls.settings(options, tables.rule_steps + 1 if tables.rule == cls.rule else 1)

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the queued gradients, and so uses them up."""
        loss = run_closure(closure)
        for options, proxy, queue in self.queues():
            pending = queue.pending(proxy)
            if queue.remote is not None:
                queue.clear(proxy)  # first, because gradients that reached some owners must not be sent again
                queue.remote.step(
                    pending, self.rule, {name: options[name] for name in self.defaults if name in options}
                )
            elif pending is not None:
                settings, steps = self.next_settings(options, queue.group), queue.group.steps
                try:
                    queue.group.step(pending.intact_batches(), self.rule, settings, pending.factor())
                except BaseException:
                    if queue.group.steps > steps:  # only the upkeep failed, so a retry must not update again
                        queue.clear(proxy)
                    raise
            queue.clear(proxy)
            queue.times_passed_over = 0
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for _, proxy, queue in self.queues():
            queue.clear(proxy)


def run_closure(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
