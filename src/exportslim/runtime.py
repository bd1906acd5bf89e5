"""Running a ``.pte`` on the stock runtime, in this process."""

import copy
import functools
import importlib
import platform
from collections.abc import Sequence
from typing import Any

import torch

from exportslim.errors import InputError
from exportslim.extras import require_executorch


@functools.cache
def get_runtime() -> Any:
    """Return ExecuTorch's ``Runtime``, with the quantized kernels registered."""
    require_executorch()
    runtime = importlib.import_module("executorch.runtime").Runtime.get()
    # The kernels come second, since on 1.6.0 the other order makes the CPU delegate several times slower.
    importlib.import_module("executorch.kernels.quantized")
    return runtime


def set_threads(count: int) -> None:
    """Resize the process's thread pool. Methods loaded earlier hold the old one, and must not run again."""
    get_runtime()
    importlib.import_module("executorch.extension.pybindings.portable_lib")._unsafe_reset_threadpool(count)


def host_in_words() -> str:
    """Return this machine's processor, with the number of threads that the runtime uses."""
    get_runtime()
    threads = importlib.import_module(
        "executorch.extension.pybindings.portable_lib"
    )._threadpool_get_thread_count()
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, with {threads} thread{'s' * (threads != 1)}"


class LoadedMethod:
    """One method of a ``.pte``, with state of its own. ``options`` go to ``Runtime.load_program``."""

    def __init__(self, pte: bytes, name: str = "forward", **options: Any):
        self.program = get_runtime().load_program(pte, **options)
        self._method = self._load(name)

    def beside(self, name: str) -> "LoadedMethod":
        """Return another method of the same file, in the same memory, so that it sees the shared state."""
        other = copy.copy(self)
        other._method = self._load(name)
        return other

    def _load(self, name: str) -> Any:
        if name not in self.program.method_names:
            names = ", ".join(sorted(self.program.method_names))
            raise InputError(f"The program has no method {name!r}. Pass one of: {names}.")
        return self.program.load_method(name)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        """Run on copies of flat inputs. Return the inputs that the method wrote, and then the outputs."""
        return self._method.execute(
            [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        )
