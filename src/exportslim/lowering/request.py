"""The arguments of ``lower``, checked, and resolved for each method."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram

from exportslim.backends.registry import get_target, target_for, with_lowering
from exportslim.backends.target import Target
from exportslim.errors import InputError
from exportslim.lowering import private
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.kernels.operator_list import OperatorList, read_operator_list
from exportslim.ops.qdq import is_quantized
from exportslim.runtime import get_runtime

Programs: TypeAlias = ExportedProgram | Mapping[str, ExportedProgram]
Partitioners: TypeAlias = Partitioner | Sequence[Partitioner] | Mapping[str, Sequence[Partitioner]]


@dataclass(frozen=True)
class Request:
    methods: dict[str, ExportedProgram]
    targets: dict[str, Target]  # one with a ``delegate`` writes it itself
    partitioners: dict[str, list[Partitioner]]
    transform_passes: dict[str, list[Any]]
    constant_methods: dict[str, Any] | None
    compile_config: EdgeCompileConfig
    backend_config: ExecutorchBackendConfig | None
    generate_etrecord: bool
    kernels: Kernels


def make_request(
    program: Programs,
    target: Target | str,
    partitioner: Partitioners | None = None,
    transform_passes: Any = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    backend_config: ExecutorchBackendConfig | None = None,
    generate_etrecord: bool = False,
    kernels: OperatorList | None = None,
) -> Request:
    methods, target = _methods(program), get_target(target)
    if partitioner is None:
        target = with_lowering(target)
        targets = dict.fromkeys(methods, _without_delegate(target) if target.partitioners else target)
        partitioners = {name: _own_partitioners(targets[name], method) for name, method in methods.items()}
    else:
        partitioners = _partitioners(partitioner, methods)
        targets = {name: _without_delegate(target_for(given, target)) for name, given in partitioners.items()}
    if any(map(is_quantized, methods.values())):
        get_runtime()  # for the quantized kernels, which the emitter must know of
    return Request(
        methods,
        targets,
        partitioners,
        _per_method("transform_passes", transform_passes, methods),
        constant_methods,
        # ExecuTorch writes to it. Its own check refuses all but Core ATen, whatever the runtime links.
        copy.copy(compile_config or private.unchecked_compile_config()),
        backend_config,
        generate_etrecord,
        Kernels() if kernels is None else Kernels(read_operator_list(kernels)),
    )


def _methods(programs: Programs) -> dict[str, ExportedProgram]:
    methods = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    if not methods:
        raise InputError("There is no method to lower. Pass an ExportedProgram, or a dict of them by name.")
    for name, program in methods.items():
        if not isinstance(program, ExportedProgram):
            raise InputError(
                f"Method {name!r} is a {type(program).__name__}, not an ExportedProgram. "
                "Export it first: torch.export.export(model, example_inputs)."
            )
        if program.dialect == "EDGE":
            raise InputError(
                f"Method {name!r} is already in the edge dialect. Pass the program from before to_edge."
            )
    return methods


def _without_delegate(target: Target) -> Target:
    return replace(target, delegate=None) if target.delegate else target


def _own_partitioners(target: Target, program: ExportedProgram) -> list[Partitioner]:
    if not target.can_lower:
        raise InputError(
            f"The target {target.name!r} has no partitioner of its own. Use optimize and the backend's own "
            "compiler, or pass partitioner=[...] to lower; an empty list means the portable kernels."
        )
    return list(target.partitioners(program)) if target.partitioners else []


def _partitioners(given: Partitioners, methods: Mapping[str, object]) -> dict[str, list[Partitioner]]:
    partitioners = _per_method("partitioner", given, methods)
    for each in (each for listed in partitioners.values() for each in listed):
        if not isinstance(each, Partitioner):
            raise InputError(f"{each!r} is not a Partitioner. Pass instances, and not classes.")
    return partitioners


def _per_method(option: str, given: Any, methods: Mapping[str, object]) -> dict[str, list[Any]]:
    """A list for each method, from one item, a list for all methods, or a dict for some."""
    if not isinstance(given, Mapping):
        given = dict.fromkeys(methods, given)
    if unknown := given.keys() - methods.keys():
        raise InputError(f"{option} names {sorted(unknown)}, but the methods are {sorted(methods)}.")
    return {name: _as_list(given.get(name)) for name in methods}


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, ExportedProgramPassManager):
        return [_AsOnePass(given)]
    return list(given) if isinstance(given, list | tuple) else [given]


class _AsOnePass(ExportedProgramPassBase):
    """In a list of passes, a bare manager would be handed a graph and not the program."""

    def __init__(self, manager: ExportedProgramPassManager):
        self._manager = manager

    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        return self._manager(program)
