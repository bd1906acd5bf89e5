"""All that exportslim knows about where a program will run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.delegate import Delegate
from exportslim.backends.quantization import Quantization
from exportslim.errors import InputError
from exportslim.ops.work import Kind, Work

# A function of the driver's ``Context``, which holds a target and so cannot be named here.
Pass: TypeAlias = Callable[[Any], None]
Step: TypeAlias = Callable[[ExportedProgram], ExportedProgram]

_BYTES_PER_OPERATION = 1 / 16
_SHAPES: dict[str, tuple[Any, str]] = {
    "passes": (Mapping, "a dict of functions by name"),
    "final_passes": (Mapping, "a dict of functions by name"),
    "partitioners": (Callable | None, "a function from a program to a list of partitioners"),
    "before_partitioning": (Sequence, "a list of functions"),
    "after_partitioning": (Sequence, "a list of functions"),
}


def bytes_and_arithmetic(work: Work) -> float:
    return 0 if work.kind is Kind.VIEW else work.bytes + work.arithmetic * _BYTES_PER_OPERATION


class Monitor(Protocol):
    """Follows a backend's compiler through one lowering."""

    def watched(self, partition: Any) -> Any:
        """Return the ``DelegationSpec`` to compile a partition with."""

    def facts(self, delegates: Sequence[Any]) -> Mapping[str, int]:
        """Return fields of ``report.lowering``, once the delegates are compiled."""


class KernelLibrary(Protocol):
    """A backend that has no delegate, and puts calls of its own kernels into an edge program."""

    def select(self, program: ExportedProgram) -> ExportedProgram:
        """Return the program with the library's kernels. The optimizer then runs once more."""

    def finish(self, program: ExportedProgram) -> ExportedProgram:
        """Return the program with the kernels that would have been in the optimizer's way."""

    def stock_passes(self, program: ExportedProgram) -> Sequence[Any]:
        """Return the ``transform_passes`` by which ExecuTorch's own flow gets there, as a baseline."""


@dataclass(frozen=True)
class Target:
    """A backend: its costs and limits, its own passes, and how a program is lowered to it.

    Derive one from a preset with ``dataclasses.replace``.

    Attributes:
        name: What reports call it.
        cost: The cost of one call, in any unit. Only comparisons of sums matter.
        can_rewrite: False for a node that passes must leave as it is.
        semantic_key: Backend metadata that is part of a node's identity. It may hold lists and dicts.
        never_shared: Operators, by name, whose duplicates must stay apart.
        max_rank: The highest rank that a rewrite may bring into the graph.
        max_stride: The longest stride that a rewrite may give a convolution or a pooling.
        extra_passes: The built-in passes, by name, that run only for the targets that ask for them.
        moves_quantized: Whether the backend takes a slice or permute of a bare integer tensor. If
            not, one stays between its dequantize and quantize, in a QDQ pattern.
        passes: The backend's own passes by name, which run in turn with the others.
        final_passes: Those that run once, last, since the others would undo them.
        partitioners: Makes ExecuTorch's partitioners for a program.
        owns: Whether a partitioner, or a pass, that the user passes is this backend's.
        before_partitioning: Steps on each edge program, after all optimization and the user's passes.
        after_partitioning: Steps that edit the tags of each ``PartitionResult``.
        monitor: Opens a ``Monitor`` around partitioning and compilation.
        takes_control_flow: False if the backend never takes a branch or a loop whole.
        runs_on_host: Whether the runtime in this process can run the result.
        unchecked_on_host: Returns a sentence on what a run on this machine cannot show, or None.
        quantization: The backend's quantized kernels, for ``quantize``. None if it has none.
        pools_may_skip: False if no rewrite may give a pooling a stride above its kernel.
        delegate: The backend's own way to write its calls. It is not used if there are ``partitioners``.
        keeps: The operators that must reach the edge dialect whole, besides those that partitioners name.
        needs_contiguous: Whether the backend would misread a program's tensors in another memory format.
        leftovers_to: The preset, with a ``delegate``, that is offered what the partitioners leave.
        kernels: Returns the operators that the device's runtime has. By default they are this machine's.
        library: The backend's kernels, if it has those in place of a delegate.
        saves_memory: Whether memory decides. Calls are then ordered for the least peak, none is traded for
            several faster ones, and the report has stock's figures too.
    """

    name: str
    cost: Callable[[Work], float] = bytes_and_arithmetic
    can_rewrite: Callable[[Node], bool] | None = None
    semantic_key: Callable[[Node], object] | None = None
    never_shared: frozenset[str] = frozenset()
    max_rank: int = 16
    max_stride: int = 1 << 30
    extra_passes: frozenset[str] = frozenset()
    moves_quantized: bool = True
    passes: Mapping[str, Pass] = field(default_factory=dict, hash=False)
    final_passes: Mapping[str, Pass] = field(default_factory=dict, hash=False)
    partitioners: Callable[[ExportedProgram], Sequence[Any]] | None = None
    owns: Callable[[Any], bool] | None = None
    before_partitioning: Sequence[Step] = field(default=(), hash=False)
    after_partitioning: Sequence[Callable[[Any], None]] = field(default=(), hash=False)
    monitor: Callable[[], AbstractContextManager[Monitor]] | None = None
    takes_control_flow: bool = True
    runs_on_host: bool = True
    quantization: Quantization | None = None
    pools_may_skip: bool = True
    delegate: Delegate | None = None
    unchecked_on_host: Callable[[], str | None] | None = None
    keeps: Sequence[Any] = field(default=(), hash=False)
    needs_contiguous: Callable[[ExportedProgram], bool] | None = None
    leftovers_to: str | None = None
    kernels: Callable[[], Collection[str]] | None = None
    library: KernelLibrary | None = None
    saves_memory: bool = False

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _SHAPES.items():
            if not isinstance(given := getattr(self, name), kind):
                raise InputError(f"A target's {name} must be {wanted}, not a {type(given).__name__}.")

    @property
    def can_lower(self) -> bool:
        return self.partitioners is not None or self.delegate is not None


def is_from(package: str, partitioner: object) -> bool:
    """Whether a partitioner's class is in a package, or derives from one that is."""
    return any(base.__module__.startswith(f"{package}.") for base in type(partitioner).__mro__)


def no_partitioners(program: ExportedProgram) -> Sequence[Any]:
    return []


GENERIC = Target("generic", partitioners=no_partitioners)
