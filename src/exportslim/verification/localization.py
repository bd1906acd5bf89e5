"""Naming the first operator at which two programs part, from the values inside both.

Rewriting renames, fuses and transposes, so results are matched by value and not by node. The search walks
back from the outputs, and stops at each result that the other program has too.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import is_getitem, output_node, source_of
from exportslim.ops.effects import written_by
from exportslim.report.lowering_facts import describe_call
from exportslim.verification.calls import Call
from exportslim.verification.distance import always_allowed, distance, finite_magnitudes, opposite_zeros
from exportslim.verification.exactness import rounded_nodes
from exportslim.verification.execution import graphs_called_by
from exportslim.verification.instance import Hook, Instance
from exportslim.verification.observation import observe
from exportslim.verification.rounding import MARGIN, round_differently

_HIGHEST_RANK_PERMUTED = 5


def describe(node: Node) -> str:
    """Return the operator, with its module and its line of source where they are known."""
    node = source_of(node) if is_getitem(node) else node
    return describe_call(label_of(node), module_of(node), source_line_of(node))


def first_difference(
    original: ExportedProgram, new: ExportedProgram, calls: Sequence[Call], by_sign: bool
) -> str | None:
    """Return a sentence on where the last of the calls first differs, or None if it does not.

    Args:
        by_sign: Whether the fault is in the sign of a zero, which is otherwise ignored.
    """
    before, after = _Trace(original, calls), _Trace(new, calls)
    allowed = _allowed_errors(before, _Trace(original, calls, is_disturbed=True))

    def is_in_new(node: Node) -> bool:
        return any(_match(before.results[node], x, allowed[node], by_sign) for x in after.values)

    def is_in_original(node: Node) -> bool:
        known = [(x, 0.0) for x in before.given] + [(x, allowed[n]) for n, x in before.results.items()]
        return any(_match(x, after.results[node], error, by_sign) for x, error in known)

    if lost := before.unmatched(is_in_new):
        # A result may be gone for a good reason, such as being narrowed. One with a counterpart is not.
        comparable = (node for node in lost if after.has_counterpart(node, before.results[node]))
        culprit = next(comparable, lost[-1])
        earlier = f" The new program has no counterpart of {describe(lost[0])}, which comes before it."
        return f"The first operator that differs is {describe(culprit)}.{earlier * (culprit is not lost[0])}"
    if added := after.unmatched(is_in_original):
        return f"The first operator that differs is the new program's {describe(added[0])}."
    return None


@dataclass
class _Value:
    tensor: torch.Tensor

    @functools.cached_property
    def norms(self) -> tuple[float, float]:
        """The mean and the largest magnitude, which no reordering changes."""
        magnitudes = finite_magnitudes(self.tensor)
        return float(magnitudes.mean()), float(magnitudes.max())


class _Trace:
    """What each operator gave in the last call, in order of execution. Of a loop, it keeps the first trip."""

    def __init__(self, program: ExportedProgram, calls: Sequence[Call], is_disturbed: bool = False):
        self.results: dict[Node, _Value] = {}
        self.graph, self.rounded, instance = program.graph, rounded_nodes(program), Instance(program)
        observe(instance, calls[:-1])
        instance.add_hooks(self._recorder)
        if is_disturbed:
            round_differently(instance, seed=0)
        given = [*calls[-1].values, *instance.start.values()]
        self.given = [_Value(x.detach()) for x in given if _is_comparable(x)]
        observe(instance, calls[-1:])
        self.values = [*self.results.values(), *self.given]

    def unmatched(self, is_matched: Callable[[Node], bool]) -> list[Node]:
        """Return the operators, in order, that reach an output or a write through unmatched results alone."""
        found, visited = set(), set()
        waiting = [output_node(self.graph), *filter(written_by, self.graph.nodes)]
        while waiting:
            if (node := waiting.pop()) in visited:
                continue
            visited.add(node)
            if node in self.results:
                if is_matched(node):
                    continue
                found.add(node)
            waiting += _operands(node)
        return [node for node in self.results if node in found]

    def has_counterpart(self, other: Node, value: _Value) -> bool:
        """Whether a result of that size has the name or the source line of another program's node."""
        origin = module_of(other), source_line_of(other)
        return any(
            node.name == other.name or (module_of(node), source_line_of(node)) == origin
            for node, own in self.results.items()
            if own.tensor.numel() == value.tensor.numel()
        )

    def _recorder(self, node: Node) -> Hook:
        def record(result: Any, _: list[Any]) -> None:
            if _is_comparable(result) and node not in self.results:
                self.results[node] = _Value(result.clone())

        return record


def _operands(node: Node) -> list[Node]:
    return [*node.all_input_nodes, *(output_node(body.graph) for body in graphs_called_by(node))]


def _is_comparable(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_quantized and value.numel() > 0


def _allowed_errors(exact: _Trace, disturbed: _Trace) -> dict[Node, float]:
    others = {node: value.tensor for node, value in disturbed.results.items()}
    allowed = dict.fromkeys(exact.results, 0.0)
    for node, value in exact.results.items():
        if node in exact.rounded or node.graph is not exact.graph:
            other = others.get(node)
            is_alike = other is not None and other.shape == value.tensor.shape
            honest = distance(value.tensor, other).largest if other is not None and is_alike else 0
            allowed[node] = max(always_allowed(value.tensor.dtype), MARGIN * honest)
    return allowed


def _match(want: _Value, got: _Value, allowed: float, by_sign: bool) -> bool:
    if (want.tensor.numel(), want.tensor.dtype) != (got.tensor.numel(), got.tensor.dtype):
        return False
    mean, largest = want.norms
    if abs(mean - got.norms[0]) > (2 * allowed + 1e-9) * max(largest, 1):
        return False
    return any(
        distance(want.tensor, x).largest <= allowed and not (by_sign and opposite_zeros(want.tensor, x).any())
        for x in _arrangements(got.tensor, want.tensor.shape)
    )


def _arrangements(tensor: torch.Tensor, shape: torch.Size) -> Iterator[torch.Tensor]:
    """Yield the tensor in this shape: reshaped, and then with its axes in each order that fits."""
    yield tensor.reshape(shape)
    if tensor.dim() <= _HIGHEST_RANK_PERMUTED:
        others = itertools.islice(itertools.permutations(range(tensor.dim())), 1, None)
        yield from (x for order in others if (x := tensor.permute(order)).shape == shape)
