"""The driver, which applies the table's rules to each call until it is legal or no rule is left.

The calls that a rule makes are legalized in turn, before they replace anything. So a rule can be taken back
if it leads to a call that the runtime cannot run.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from exportslim.driver.cleanup import erase_unused
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import dtype_of, is_tensor, name_of, results_of, shape_of, tensors_of, value_of
from exportslim.graph.tracing import Tracer
from exportslim.lowering.legalize.legality import Legality
from exportslim.lowering.legalize.rules import memory
from exportslim.lowering.legalize.rules.registry import Rule, RuleKind

aten = torch.ops.aten

ORDINARY = frozenset(RuleKind) - {RuleKind.EARLY, RuleKind.STRIDES, RuleKind.LAST}

# The runtime drops assertions, and these would keep alive a tensor that it cannot compute.
_CHECKS = ("_assert_tensor_metadata", "_linalg_check_errors")
_WHILE_TRACING: dict[Any, Any] = {
    aten.as_strided.default: memory.traced_as_strided,
    aten._linalg_check_errors.default: lambda *args, **kwargs: None,
}


def legalize(editor: Editor, legality: Legality) -> None:
    """Legalize the top level of a functional program."""
    apply_rules(editor, legality, {RuleKind.STRIDES})
    apply_rules(editor, legality, ORDINARY)


def apply_rules(editor: Editor, legality: Legality, kinds: Collection[RuleKind]) -> bool:
    """Apply the rules of some kinds, and return whether any applied. Only early rules reach into bodies."""
    nodes = list(editor.nodes() if RuleKind.EARLY in kinds else editor.module.graph.nodes)
    for check in (node for node in nodes if name_of(node) in _CHECKS and RuleKind.EARLY not in kinds):
        editor.erase(check)
    sweep = _Sweep(editor, legality, kinds)
    # A rewrite changes the strides of what follows it, so the last call that depends on them goes first.
    for node in reversed(nodes) if RuleKind.STRIDES in kinds else nodes:
        sweep.legalize(node, frozenset())
    erase_unused(editor, [node for node in editor.module.graph.nodes if node.op == "call_function"])
    return sweep.changed


class _Sweep:
    def __init__(self, editor: Editor, legality: Legality, kinds: Collection[RuleKind]):
        self._editor, self._legality, self._kinds = editor, legality, kinds
        self._tracer = Tracer(_WHILE_TRACING)
        self.changed = False

    def legalize(self, node: Node, tried: frozenset[Any]) -> bool:
        """Return whether the node ends up legal. The ``tried`` rules led to it, and must not recur."""
        if node in self._editor.erased:
            return True
        self._editor.focus = node
        dtypes = tuple(tensor.dtype for x in node.all_input_nodes for tensor in tensors_of(x))
        for rule in self._legality.rules_to_try(self._editor, node, self._kinds):
            step = (rule, node.target, dtypes)
            if step not in tried and (is_legal := self._apply(rule, node, tried | {step})) is not None:
                return is_legal
        return self._legality.is_legal(self._editor, node)

    def _apply(self, rule: Rule, node: Node, tried: frozenset[Any]) -> bool | None:
        """Return whether what replaced the node is legal, or None if the rule declined."""
        editor, builder = self._editor, Builder(self._editor, node)
        if (operands := rule.operands(editor, node)) is None:
            return None
        if (results := self._tracer.inline(builder, rule.function, *operands[0], **operands[1])) is None:
            return None
        results = results if isinstance(results, list | tuple) else [results]
        used = {index: old for index, old in results_of(node).items() if old.users}
        if not all(_can_replace(old, results[index]) for index, old in used.items()):
            erase_unused(editor, builder.created)
            return None
        # This node stands in for the users, and follows the results as they are rewritten in turn.
        with node.graph.inserting_before(node):
            holder = node.graph.call_function(_hold, tuple(results[index] for index in used))
        erase_unused(editor, builder.created)
        is_legal = all([self.legalize(new, tried) for new in builder.created])  # noqa: C419
        results = holder.args
        editor.erase(holder)
        is_optional = rule.kind is RuleKind.PREFERRED and self._legality.runs_as_it_is(node)
        if not is_legal and (is_optional or rule.kind is RuleKind.FALLBACK):
            return None  # What the rule made is unused, and goes at the end of the sweep.
        for old, new in zip(used.values(), results, strict=True):
            editor.replace(old, _as_replacement(editor, new, old, node))
        for old in dict.fromkeys([*results_of(node).values(), node]):
            editor.erase(old)
        self.changed = True
        return is_legal


def _hold(*results: Any) -> None:
    """This is the target of a node that only keeps others in use."""


def _can_replace(old: Node, new: Any) -> bool:
    if isinstance(new, dict) or not is_tensor(old):
        return new is not None
    return is_tensor(new) and list(map(sizes.hint, shape_of(new))) == list(map(sizes.hint, shape_of(old)))


def _as_replacement(editor: Editor, new: Any, old: Node, call: Node) -> Any:
    """Return a rule's result in the old one's dtype, or a selection under the old length's symbol."""
    builder = Builder(editor, call)
    if isinstance(new, dict):
        return builder.select(new["values"], new["mask"], value_of(old))
    return builder.cast(new, dtype_of(old)) if is_tensor(old) and dtype_of(new) != dtype_of(old) else new
