"""All that needs a GPU, offline, in parts of under 8 minutes each. Results go to benchmarks/results/gpu.json.

make gpu-check [PART="tests sanitizers"]
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from benchmarks.timing import record

PART_SECONDS = 470
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-rsfE", "--tb=short", "--skip-missing"]
# A kernel that never ends costs one of the processes, and not the whole part.
IN_PARALLEL = ["-n", "auto", "--maxprocesses", "6", "--durations", "5"]
IN_PARALLEL += ["-o", "faulthandler_timeout=180", "-o", "faulthandler_exit_on_timeout=true"]
# A sample that reaches specialised dims, and every kernel but store_moment: graphs need the caching allocator.
_ENGINE_TESTS = ("lookup", "optimizers", "index", "collections", "bad_input", "copies", "exchange")
SANITIZED = ["tests/cli/test_doctor.py", *(f"tests/engine/test_{name}.py" for name in _ENGINE_TESTS)]
SANITIZED += [
    "tests/engine/test_tiers.py::test_a_replicas_hit_rate_nears_the_best_fixed_choice_and_recovers_from_a_shift"
]
# racecheck sees only shared memory. The masks of warp collectives are synccheck's.
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
Commands = dict[str, list[str]]


def benchmark(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{name}", "--device", "cuda", *arguments]


def toolkit(program: str) -> str:
    return shutil.which(program) or f"/usr/local/cuda/bin/{program}"


def sanitized(tool: str) -> list[str]:
    # Without the caching allocator, the sanitizer sees each tensor's bounds.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", toolkit("compute-sanitizer"), "--tool", tool]
    command += ["--launch-timeout", "0"]  # imports and collection come before the first CUDA call
    # A failed API call that matters raises in Python; libraries also probe with calls that are meant to fail.
    command += ["--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no"]
    if tool != "initcheck":  # which must also see torch's kernels, since they fill what ours read
        command += ["--kernel-name", "kns=gpuemb_"]
    return [*command, *PYTEST, "-m", "gpu and not large", "-k", "not compiled", *SANITIZED]


def profiled() -> list[str]:
    options = ["--clock-control", "none", "--profile-from-start", "off", "--kernel-name", "regex:gpuemb_"]
    return [toolkit("ncu"), *options, "--set", "detailed", *benchmark("sequence", "sequence")]


def parts() -> dict[str, Commands]:
    """A part's commands run side by side, so a part that is timed has one."""
    peers = "torch,fbgemm" if find_spec("fbgemm_gpu") else "torch"
    return {
        "tests": {"pytest": [*PYTEST, *IN_PARALLEL, "-m", "gpu"]},
        "sanitizers": {tool: sanitized(tool) for tool in SANITIZERS},
        "sequence": {"sequence": benchmark("sequence", "--record", "sequence", "bulk", "scan", "interactions")},
        "tiered": {"tiered": benchmark("sequence", "--record", "tiered")},
        "profile": {"ncu": profiled()},
        "deepfm": {"deepfm": benchmark("gpu_check_deepfm", "--record")},
        "step": {"step": benchmark("step", "--record", "--peers", peers)},
    }


def missing_packages() -> list[str]:
    """Without gpuemb's own dependencies, the tests of serving, deltas and NCCL could only be skipped."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], "pytest", "pytest-xdist", "hypothesis", "filelock"]
    names = (re.split(r"[^\w.-]", requirement)[0] for requirement in needed)
    return [name for name in names if not list(metadata.distributions(name=name))]


def stop(process: psutil.Popen) -> None:
    """With its children, which would keep the GPU busy under the next part's timings."""
    with suppress(psutil.NoSuchProcess):
        for one in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()


def run(label: str, command: list[str], seconds: float = PART_SECONDS) -> dict[str, str]:
    shown = " ".join([os.path.basename(word) if os.path.isabs(word) else word for word in command])
    print(f"{label}: $ {shown}\n", end="", flush=True)
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    try:
        process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except FileNotFoundError:
        return {"command": shown, "outcome": "not installed"}
    is_late = threading.Event()

    def expire() -> None:
        is_late.set()
        stop(process)

    (timer := threading.Timer(seconds, expire)).start()
    with process:
        for line in process.stdout or ():
            print(f"{label}: {line.decode(errors='replace').rstrip()}\n", end="", flush=True)
        code = process.wait()
    timer.cancel()
    outcome = "timed out" if is_late.is_set() else f"exit status {code}" if code else "passed"
    return {"command": shown, "outcome": outcome}


def main() -> None:
    known = parts()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(known))
    names = parser.parse_args().names or list(known)
    if unknown := set(names) - known.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    if missing := missing_packages():
        sys.exit(f"gpu-check needs {', '.join(missing)}. On an offline machine, install them from wheels.")
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none")
    failed = []
    for name in names:
        with ThreadPoolExecutor(len(known[name])) as pool:
            outcomes = list(pool.map(run, known[name], known[name].values()))
        record(f"check_{name}", outcomes, torch.device("cuda"))
        failed += [outcome for outcome in outcomes if outcome["outcome"] != "passed"]
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
