"""Running a ``.pte`` on the real runtime, loaded as an app loads it."""

import contextlib
import functools
import inspect
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, SymIntArgument

from exportslim.backends.registry import PHONE_OPTIONS
from exportslim.backends.target import Target
from exportslim.lowering import Lowered
from exportslim.runtime import get_runtime
from exportslim.spooling import Spool
from exportslim.verification import private
from exportslim.verification.calls import declared_inputs
from exportslim.verification.execution import Results


def obstacle_for_target(target: Target) -> str | None:
    return None if target.runs_on_host else f"A .pte for {target.name} does not run on this machine."


def obstacle_to_running(lowered: Lowered) -> str | None:
    """Return why a ``.pte`` that may well be right cannot run in this process, or None if it can."""
    if obstacle := obstacle_for_target(lowered.target):
        return obstacle
    from exportslim.lowering.diagnostics.facts import backends_of, delegates_of
    from exportslim.lowering.diagnostics.kernels import missing_kernels
    from exportslim.lowering.kernels import Kernels

    runtime = get_runtime()
    needed = backends_of(delegates_of(lowered.edge_programs))
    if lacking := sorted(set(needed) - set(runtime.backend_registry.registered_backend_names)):
        return f"The runtime on this machine has no {' and no '.join(lacking)}."
    if missing := missing_kernels(lowered.edge_programs, Kernels()):
        return f"The runtime on this machine cannot run {missing[0]}"
    if lowered.ptds and "data_path" not in inspect.signature(runtime.load_program).parameters:
        return f"This runtime's Python API takes no data file, and the result has {len(lowered.ptds)}."
    return None


def runtime_inputs(arguments: Iterable[Any]) -> list[Any]:
    """Return the arguments with each tensor contiguous or channels-last, as the runtime requires."""
    return [
        x.contiguous()
        if isinstance(x, torch.Tensor) and not x.is_contiguous(memory_format=torch.channels_last)
        else x
        for x in arguments
    ]


def shared_state_of(result: object) -> tuple[str, ...]:
    facts = result.report.lowering if isinstance(result, Lowered) else None
    return facts.shared_state if facts else ()


class Session(contextlib.ExitStack):
    """A loaded ``.pte``, which runs as an ``Execution`` does and keeps its state from call to call.

    It is held by the runtime's default ``Module``, which gives each method arenas of its own, unless its
    methods share state or ``shares_arenas`` is set. Closing the session frees the file's memory.

    Attributes:
        last_seconds: The time of the last call. A method's first call also loads it.
    """

    def __init__(self, lowered: Lowered, shares_arenas: bool = False):
        super().__init__()
        self._pte, self._data = lowered.pte, _one_data_file(lowered)
        self._sources: list[bytes | str] = []  # The runtime reads them for as long as it lives.
        self._shares_arenas = shares_arenas or bool(shared_state_of(lowered))
        self._written_inputs = {name: _written_inputs(each) for name, each in lowered.edge_programs.items()}
        self._sizes = {name: _dynamic_integers(each) for name, each in lowered.edge_programs.items()}
        self._load_method: Callable[[str], Any] | None = None
        self._methods: dict[str, Any] = {}
        self.last_seconds = 0.0
        self.callback(self._unload)

    def run(self, method: str, arguments: Iterable[Any]) -> Results:
        after, written = list(arguments), self._written_inputs[method]
        copies = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in runtime_inputs(after)]
        copies = [torch.tensor(x) if at in self._sizes[method] else x for at, x in enumerate(copies)]
        with _as_on_a_phone():
            if method not in self._methods:
                self._load_method = self._load_method or self._loader()
                self._methods[method] = self._load_method(method)
            begun = time.perf_counter()
            results = self._methods[method](copies)
            self.last_seconds = time.perf_counter() - begun
        for position, value in zip(written, results, strict=False):
            after[position] = value
        return Results(results[len(written) :], after)

    def reload_methods(self) -> None:
        """Have each method loaded again. Shared arenas keep what the calls so far left in them."""
        self._methods.clear()

    def _loader(self) -> Callable[[str], Any]:
        """Large files are mapped. Small ones go as bytes, which is how an app embeds them."""
        files = [self._pte, *filter(None, [self._data])]
        by_path = any(each.path for each in files) or (self._shares_arenas and self._data is not None)
        self._sources = [self._path_of(each) if by_path else bytes(each) for each in files]
        pte, data = self._sources[0], self._sources[1] if self._data else None
        if self._shares_arenas:
            return private.load_program(pte, **{"data_path": data} if data else {}).load_method
        module = private.load_module(pte, data)
        return lambda method: functools.partial(module.run_method, method)

    def _path_of(self, data: Spool) -> str:
        if data.path:
            return data.path
        path = Path(self.enter_context(tempfile.TemporaryDirectory()), "file")
        path.write_bytes(bytes(data))
        return str(path)

    def _unload(self) -> None:
        self._methods, self._load_method = {}, None


def _one_data_file(lowered: Lowered) -> Spool | None:
    """Return all the data files as one, since the runtime's Python API takes no more."""
    files = list(lowered.ptds.values())
    return private.merged_data(files) if len(files) > 1 else next(iter(files), None)


@contextlib.contextmanager
def _as_on_a_phone() -> Iterator[None]:
    """Give the backends the options of the builds for phones. The bindings can from ExecuTorch 1.6 on."""
    backends = get_runtime().backend_registry
    with contextlib.ExitStack() as undo:
        for backend, options in PHONE_OPTIONS.items():
            if hasattr(backends, "set_option") and backends.is_available(backend):
                undo.callback(backends.set_option, backend, backends.get_option(backend, options))
                backends.set_option(backend, options)
        yield


def _dynamic_integers(program: ExportedProgram) -> set[int]:
    """Return the positions of the ``int`` arguments that the file takes as tensors."""
    given = (spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT)
    return {at for at, argument in enumerate(given) if isinstance(argument, SymIntArgument)}


def _written_inputs(emitted: ExportedProgram) -> list[int]:
    """Return the positions of the inputs that a method writes, which the runtime returns first."""
    names, specs = list(declared_inputs(emitted)), emitted.graph_signature.output_specs
    return [names.index(str(spec.target)) for spec in specs if spec.kind is OutputKind.USER_INPUT_MUTATION]
