"""Importing ExecuTorch's Cortex-M backend."""

import importlib.resources
import importlib.util
from typing import Any

from exportslim.errors import InputError
from exportslim.runtime import get_runtime

PACKAGE = "executorch.backends.cortex_m"
# With these it converts layouts by itself, and knows how much scratch memory each kernel needs.
_NEEDED = ("passes/explicit_layout_pass.py", "library/cmsis_nn.py")
_CMSIS_NN = (f"{PACKAGE}.library._cmsis_nn", "cmsis_nn")


def is_installed() -> bool:
    package = importlib.resources.files("executorch").joinpath("backends/cortex_m")
    return all(package.joinpath(x).is_file() for x in _NEEDED) and any(
        map(importlib.util.find_spec, _CMSIS_NN)
    )


def backend_module(name: str) -> Any:
    if not is_installed():
        raise InputError(
            "The Cortex-M targets need ExecuTorch 1.6 or later, with CMSIS-NN's Python module, as its wheel "
            "has. To install, run: pip install --upgrade 'executorch>=1.6'"
        )
    get_runtime()  # before Arm's modules, which load the quantized kernels
    return importlib.import_module(f"{PACKAGE}.{name}")
