"""Timing, and the record of a run."""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from gpuemb.kernels.host_memory import map_pages

RESULTS = Path(__file__).parent / "results"
Calls = tuple[Callable[[int], object], Callable[[int], object]]  # gpuemb's, and its peer's


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(call: Callable[[int], object], count: int, device: torch.device) -> float:
    """Milliseconds for each of call(0) to call(count - 1), run back to back."""
    synchronize(device)
    start = time.perf_counter()
    for index in range(count):
        call(index)
    synchronize(device)
    return (time.perf_counter() - start) * 1000 / count


def compare(
    calls: Mapping[str, Callable[[int], object]], count: int, device: torch.device, rounds: int = 7
) -> dict[str, dict[str, float]]:
    """Times the contestants in turn, so that a noisy moment falls on all alike. One round warms up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            times[name].append(time_calls(call, count, device))
    return {
        name: {"ms": statistics.median(spans[1:]), "least": min(spans[1:]), "most": max(spans[1:])}
        for name, spans in times.items()
    }


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, by a copy of 1 GiB."""
    source, target = (torch.ones(1 << 28, device=device) for _ in range(2))
    return 2 * source.nbytes / compare({"copy": lambda _: target.copy_(source)}, 2, device, 3)["copy"]["ms"] * 1000


def first_touch_bandwidth() -> float:
    """Bytes a second at which the machine supplies host memory that was never used, which bounds a table's growth."""
    pages = [torch.from_numpy(map_pages(1 << 28)) for _ in range(8)]
    return pages[0].nbytes / statistics.median(time_calls(one.fill_, 1, one.device) for one in pages) * 1000


def machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        models = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
        name = next(models, ": unknown").partition(": ")[2]
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def record(section: str, results: Any, device: torch.device) -> None:
    """Replaces one section of results/cpu.json or results/gpu.json."""
    from gpuemb.kernels.sources import source_hash

    path = RESULTS / ("gpu.json" if device.type == "cuda" else "cpu.json")
    sections = json.loads(path.read_text()) if path.exists() else {}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    sections[section] = {**machine(device), "kernels": source_hash(), "results": rounded}
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps(sections, indent=1, sort_keys=True) + "\n")
