"""What a backend declares if it writes its delegate itself, in place of one of ExecuTorch's partitioners.

Lowering derives the rest: which calls form regions, the order in which they run, and the reason for each
call that stays outside.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import Node

from exportslim.graph.editor import Editor

_REFUSAL = "undelegated_because"


class Fragment(Protocol):
    """The backend's operations for one node."""

    @property
    def reads(self) -> Mapping[Node, Any]:
        """The nodes whose values it needs. It may look past the node's own operands."""

    @property
    def literals(self) -> Mapping[Any, torch.Tensor]:
        """The constants that it needs as further inputs, by the backend's own handle for each."""


@dataclass(frozen=True)
class Compiled:
    """One region, as the runtime loads it.

    Attributes:
        weights: ExecuTorch's ``NamedDataStoreOutput``, with the bytes that the blob refers to.
        peak_bytes: The most memory that the region's inner tensors take at once.
    """

    blob: bytes
    weights: Any
    peak_bytes: int


@dataclass(frozen=True)
class Algorithm:
    """A faster way to compute the calls of one layer.

    Attributes:
        growth: The bytes that it adds to the constants.
        saving: The estimated share of the time of all such layers that it saves.
        apply: Rewrites the calls.
        decline: Records a reason for leaving them as they are.
    """

    name: str
    growth: int
    saving: float
    apply: Callable[[], None]
    decline: Callable[[str], None]


class Delegate(Protocol):
    """A backend that takes a program's calls in ATen, region by region."""

    @property
    def backend_id(self) -> str:
        """The name under which the runtime registers the backend."""

    @property
    def stock_target(self) -> str:
        """The preset that reaches the same backend by ExecuTorch's partitioner, as a baseline."""

    @property
    def call_cost(self) -> float:
        """The cost of entering and leaving the delegate."""

    @property
    def most_arguments(self) -> int:
        """The number of inputs and results that one call may have."""

    @property
    def widened_dtypes(self) -> Collection[torch.dtype]:
        """The 16-bit floats that it has no kernels for. Their arithmetic is done in float32."""

    @property
    def passes(self) -> Mapping[str, Callable[[Any], None]]:
        """The passes that put decomposed calls into the forms that the backend takes, by name."""

    def keeps(self, node: Node) -> bool:
        """Return whether the backend wants the call whole, and not decomposed."""

    def prepare(self, editor: Editor) -> None:
        """Edit the decomposed program once, before the backend's passes run."""

    def is_pinned(self, node: Node) -> bool:
        """Return whether ``prepare`` added the node, and no pass may change it."""

    def has_algorithms(self, node: Node) -> bool:
        """Return whether the call is of a kind that ``algorithms`` looks at."""

    def algorithms(self, contexts: Sequence[Any]) -> Sequence[Sequence[Algorithm]]:
        """Return the alternatives for each layer that has any, given a ``Context`` for each program."""

    def select(self, node: Node, editor: Editor) -> Fragment | str:
        """Return how the backend computes a node, or why it cannot."""

    def saving(self, node: Node) -> float:
        """Return the cost that delegating the node saves, in the unit of ``call_cost``."""

    def join(
        self,
        fragments: Mapping[Node, Any],
        operands: Sequence[Node],
        literals: Mapping[Any, Node],
        results: Sequence[Node],
    ) -> Any:
        """Return the backend's own graph of a region. ``literals`` says which operand holds each."""

    def compile(
        self, graph: Any, input_orders: Sequence[Sequence[int]], output_orders: Sequence[Sequence[int]]
    ) -> Compiled:
        """Compile what ``join`` returned, given the order in memory of each argument's axes."""


def note_refusal(node: Node, reason: str) -> None:
    """Record why a delegate left a call. Only ``custom`` outlives retracing, and so reaches the report."""
    node.meta["custom"] = {_REFUSAL: reason, **node.meta.get("custom", {})}


def refusal_of(node: Node) -> str:
    return node.meta.get("custom", {}).get(_REFUSAL, "")
