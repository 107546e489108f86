"""NVRTC builds every kernel with no driver present. This is not a GPU run."""

import ctypes
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import triton
from cupy_backends.cuda.libs import nvrtc

from gpuemb.kernels import abi
from gpuemb.kernels.cupy_backend import COMPILE_OPTIONS
from gpuemb.kernels.gpu import UNITS, by_value, unit_source

ADDED_BY_CUPY = ["-ftz=true", "--device-as-default-execution-space"]


@cache
def compiled(source, architecture):
    """The cubin and the assembler's report."""
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    options = [*COMPILE_OPTIONS, *ADDED_BY_CUPY, f"-arch=sm_{architecture}", "--ptxas-options=-v", "--no-cache"]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    # CuPy takes the last byte for a terminator, and drops it.
    return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(("unit", "dim"), [*[(unit, 0) for unit in UNITS], ("lookup", 128), ("step", 128)])
def test_kernels_compile_without_warnings_or_spills(unit, dim, architecture):
    _, log = compiled(unit_source(unit, dim), architecture)
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert set(spills) == {("0", "0")}, log
    assert "warning" not in log


@pytest.mark.parametrize(("unit", "kernel"), [("lookup", "pool"), ("step", "update_kSgd"), ("step", "update_kAdam")])
@pytest.mark.parametrize("dim", [0, 128])
def test_rows_move_in_16_byte_loads_and_stores(unit, kernel, dim, tmp_path):
    (tmp_path / "unit.cubin").write_bytes(compiled(unit_source(unit, dim), 90)[0])
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    command = [tools / "cuobjdump", "-sass", "-fun", f"gpuemb_{kernel}", tmp_path / "unit.cubin"]
    code = subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": tools}).stdout
    assert len(re.findall(r"\bLDG?\.E\.128", code)) >= 4
    assert len(re.findall(r"\bSTG?\.E[.A-Z]*\.128", code)) >= 4


def test_python_lays_out_every_struct_as_the_compiler_does():
    checks = []
    for name in abi.STRUCT_NAMES:
        struct = getattr(abi, name)
        checks.append(f'static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "{name}");')
        for field, _ in struct._fields_:
            checks.append(f'static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset}, "{field}");')
    source = '#include <cstddef>\n#include "abi.h"\nusing namespace gpuemb;\n' + "\n".join(checks)
    command = ["g++", "-fsyntax-only", f"-I{abi.SOURCES}", "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(abi.STRUCT_NAMES) == (abi.SOURCES / "abi.h").read_text().count("\nstruct ")


@pytest.mark.parametrize("name", ["Lookup", "BagGradient", "GpuStep", "Items"])
def test_cupy_gets_each_argument_as_one_element_with_the_same_bytes(name):
    struct = getattr(abi, name)
    argument = struct.from_buffer_copy(np.random.default_rng(0).bytes(ctypes.sizeof(struct)))
    packed = by_value(argument)
    assert (packed.shape, packed.dtype.names) == ((1,), None)
    assert ctypes.string_at(packed.ctypes.data, packed.itemsize) == bytes(argument)
