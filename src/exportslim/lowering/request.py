"""The arguments of ``lower``, checked, and resolved for each method."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.export import ExportedProgram

from exportslim.backends.delegate import Delegate
from exportslim.backends.registry import get_target, target_for
from exportslim.backends.target import Target
from exportslim.errors import InputError
from exportslim.lowering.delegate.partitioners import is_partitioner
from exportslim.lowering.executorch.config import BackendConfig, CompileConfig, own_compile_config
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.kernels.operator_list import DEFAULT, OperatorList, read_operator_list
from exportslim.ops.qdq import is_quantized
from exportslim.runtime import get_runtime

Programs: TypeAlias = ExportedProgram | Mapping[str, ExportedProgram]
Partitioners: TypeAlias = Any  # One of ExecuTorch's partitioners, a list of them, or a list for each method.


@dataclass(frozen=True)
class Request:
    methods: dict[str, ExportedProgram]
    targets: dict[str, Target]
    delegate: Delegate | None  # The backend that writes its own calls, in place of any partitioner.
    partitioners: dict[str, list[Any]]
    transform_passes: dict[str, list[Any]]
    constant_methods: dict[str, Any] | None
    compile_config: CompileConfig
    backend_config: BackendConfig
    disabled: frozenset[str]
    generate_etrecord: bool
    max_constant_growth: int | None
    dump_dir: str | os.PathLike[str] | None
    kernels: Kernels
    second_target: Target | None  # The backend that is offered what the partitioners leave.

    @property
    def target(self) -> Target:
        """The target of the first method, which stands for the file."""
        return next(iter(self.targets.values()))


def make_request(
    program: Programs,
    target: Target | str,
    *,
    partitioner: Partitioners | None = None,
    transform_passes: Any = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: CompileConfig | None = None,
    backend_config: BackendConfig | None = None,
    disable: Collection[str] = (),
    generate_etrecord: bool = False,
    max_constant_growth: int | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    kernels: OperatorList | None = None,
) -> Request:
    methods, target = _methods(program), get_target(target)
    passes = _per_method("transform_passes", transform_passes, methods)
    if partitioner is None:
        targets = dict.fromkeys(methods, target)
        partitioners = {name: _own_partitioners(target, method) for name, method in methods.items()}
    else:
        partitioners = _partitioners(partitioner, methods)
        targets = {name: target_for(given, passes[name], target) for name, given in partitioners.items()}
    if any(map(is_quantized, methods.values())):
        get_runtime()  # It registers the quantized kernels, which the emitter must know of.
    runtime = _kernels_of(next(iter(targets.values())), kernels)
    return Request(
        methods,
        targets,
        target.delegate if partitioner is None and not target.partitioners else None,
        partitioners,
        passes,
        constant_methods,
        own_compile_config(compile_config),
        backend_config or BackendConfig(),
        frozenset([disable] if isinstance(disable, str) else disable),
        generate_etrecord,
        max_constant_growth,
        dump_dir,
        runtime,
        _second_target(target, runtime) if partitioner is None else None,
    )


def _kernels_of(target: Target, given: OperatorList | None) -> Kernels:
    default = frozenset(target.kernels()) if target.kernels else None
    # What a GPU leaves to the CPU is mostly small, and there the number of calls counts.
    has_faster_forms = not (target.saves_memory or target.leftovers_to)
    return Kernels(read_operator_list(DEFAULT if given is None else given), default, has_faster_forms)


def _second_target(target: Target, runtime: Kernels) -> Target | None:
    if target.leftovers_to is None:
        return None
    if (delegate := (second := get_target(target.leftovers_to)).delegate) is None:
        raise InputError(f"leftovers_to is {second.name!r}, which writes no delegate of its own.")
    return second if runtime.has_backend(delegate.backend_id) else None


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


def _own_partitioners(target: Target, program: ExportedProgram) -> list[Any]:
    if not target.can_lower:
        raise InputError(
            f"The target {target.name!r} has no partitioner of its own. Use optimize and the backend's own "
            "compiler, or pass partitioner=[...] to lower; an empty list means the portable kernels."
        )
    return list(target.partitioners(program)) if target.partitioners else []


def _partitioners(given: Partitioners, methods: Mapping[str, object]) -> dict[str, list[Any]]:
    partitioners = _per_method("partitioner", given, methods)
    for each in (each for listed in partitioners.values() for each in listed):
        if not is_partitioner(each):
            raise InputError(f"{each!r} is not a Partitioner. Pass instances, and not classes.")
    return partitioners


def _per_method(option: str, given: Any, methods: Mapping[str, object]) -> dict[str, list[Any]]:
    """Return a list for each method, from one item, a list for all methods, or a dict for some."""
    if not isinstance(given, Mapping):
        given = dict.fromkeys(methods, given)
    if unknown := given.keys() - methods.keys():
        raise InputError(f"{option} names {sorted(unknown)}, but the methods are {sorted(methods)}.")
    return {name: _as_list(given.get(name)) for name in methods}


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
