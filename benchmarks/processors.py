"""Figures for other processors than this machine's: Arm by emulation, and AVX2 by hiding AVX-512."""

import ctypes
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

WITHOUT_AVX512 = "EXPORTSLIM_BENCH_AVX2"  # A variable of the environment, since it acts before any import.

_AVX2, _AVX512 = 28, 29  # the places of these flags in cpuinfo's ``cpuinfo_x86_isa``


def hide_avx512() -> None:
    """Make XNNPACK choose its AVX2 kernels in this process. It chooses once, when its library is loaded."""
    assert "executorch.runtime" not in sys.modules, "the runtime has chosen its kernels already"
    package = importlib.util.find_spec("executorch")
    assert package and package.submodule_search_locations
    folder = Path(next(iter(package.submodule_search_locations)))
    cpuinfo = ctypes.CDLL(str(folder / "lib" / "libexecutorch_threadpool.so"))
    cpuinfo.cpuinfo_initialize()
    flags = (ctypes.c_bool * (_AVX512 + 1)).in_dll(cpuinfo, "cpuinfo_isa")
    assert flags[_AVX2], "this processor has no AVX2"
    flags[_AVX512] = False


def instructions(pte: bytes, inputs: Sequence[object], cpu: str) -> int:
    """Return what a second call executes on an emulated Arm processor. The first also sets up."""
    with importlib.import_module("tests.phone").load(pte, cpu) as program:
        program.call("forward", *inputs)
        return int(program.call("forward", *inputs).instructions)
