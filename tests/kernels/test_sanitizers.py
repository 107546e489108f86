"""The CPU build under the address, undefined-behaviour and thread sanitizers."""

import os
import platform
import subprocess
import sys

import pytest

from gpuemb.kernels import abi

ENGINE = "tests/engine/test_"
RUNS = {
    "address,undefined": (
        "asan",
        ["-march=native"],
        [
            ENGINE + name + ".py"
            for name in ("lookup", "optimizers", "collections", "bad_input", "index", "against_a_dict", "exchange")
        ],
    ),
    "thread": (
        "tsan",
        [],
        [
            ENGINE + "index.py",
            ENGINE + "exchange.py::test_routing_and_borrowing_on_many_threads",
            ENGINE + "reproducible.py::test_the_cpu_repeats_bitwise_at_any_thread_count",
            ENGINE + "tiers.py::test_many_threads_train_one_tiered_table",
        ],
    ),
}


@pytest.mark.parametrize("sanitizer", RUNS)
def test_sanitizer_is_silent(sanitizer, tmp_path):
    runtime, flags, tests = RUNS[sanitizer]
    library = tmp_path / "library.so"
    compiler = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-fopenmp-simd"]
    flags = [*flags, f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-fno-sanitize=pointer-overflow"]
    subprocess.run([*compiler, *flags, abi.SOURCES / "cpu" / "library.cpp", "-o", library], check=True)
    preloads = [
        subprocess.check_output(["g++", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in (runtime, "stdc++")
    ]
    settings = [
        f"LD_PRELOAD={' '.join(preloads)}",
        "ASAN_OPTIONS=detect_leaks=0",
        "TSAN_OPTIONS=halt_on_error=1",
        f"GPUEMB_SANITIZED_LIBRARY={library}",
    ]
    pytest_options = [
        "-q",
        "-s",
        "-x",
        "-p",
        "tests.kernels.sanitized",
        "-m",
        "not large and not gpu",
        "-k",
        "not emulator",
    ]
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    command = [
        "setarch",
        platform.machine(),
        "-R",
        "env",
        *settings,
        sys.executable,
        "-m",
        "pytest",
        *pytest_options,
        *tests,
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert result.returncode == 0, result.stderr[:6000] + result.stdout[-3000:]
