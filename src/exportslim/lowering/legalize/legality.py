"""What is legal: the calls that a backend keeps, and those that the runtime runs as they are."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import operator_of
from exportslim.lowering.kernels import Kernels, is_complex, needs_kernel
from exportslim.lowering.legalize.rules.generic import is_beyond_core
from exportslim.lowering.legalize.rules.parts import is_join, is_split
from exportslim.lowering.legalize.rules.registry import Rule, RuleKind, rules_for
from exportslim.ops import effects

Keeps: TypeAlias = Callable[[Node], bool]

_FOR_ILLEGAL_CALLS = (RuleKind.EARLY, RuleKind.NEEDED, RuleKind.FALLBACK)


@dataclass(frozen=True)
class Legality:
    """``keeps`` says whether a backend or the user wants a call whole."""

    kernels: Kernels
    keeps: Keeps

    def is_legal(self, editor: Editor, node: Node) -> bool:
        """Whether the call may stay in the program."""
        return self._is_kept(editor, node) or self.kernels.problem(node) is None

    def runs_as_it_is(self, node: Node) -> bool:
        """Whether the call would reach a kernel that takes it, with no decomposition on the way."""
        if operator_of(node) is None:
            return False
        return not needs_kernel(node) or not (is_beyond_core(node) or self.kernels.problem(node))

    def rules_to_try(self, editor: Editor, node: Node, kinds: Collection[RuleKind]) -> list[Rule]:
        """Return the rules of the given kinds that should be tried on a call, in order."""
        rules = [rule for rule in rules_for(node) if rule.kind in kinds and rule.matches(node)]
        if not rules or (operator_of(node) and effects.written_by(node)):
            return []
        if is_join(node):  # Other rules look through a join, so it has to stay until they are done.
            return [rule for rule in rules if rule.kind is RuleKind.LAST and not self.kernels.links(node)]
        if self._is_kept(editor, node):
            return [rule for rule in rules if rule.is_required]
        runs = self.runs_as_it_is(node)
        needless = _FOR_ILLEGAL_CALLS + (() if self.kernels.has_faster_forms else (RuleKind.PREFERRED,))
        return [rule for rule in rules if not (runs and rule.kind in needless)]

    def _is_kept(self, editor: Editor, node: Node) -> bool:
        if is_complex(node):  # No backend takes a complex tensor.
            return is_join(node) or is_split(editor, node)
        # A reshape stands for a view, with a copy before it if the final strides ask for one.
        return node.target is torch.ops.aten.reshape.default or self.keeps(node)


def must_be_rewritten(node: Node) -> bool:
    """Whether ``to_edge`` would get the call wrong, so that no partitioner may see it."""
    return is_complex(node) or any(rule.is_required and rule.matches(node) for rule in rules_for(node))
