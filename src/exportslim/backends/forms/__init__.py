"""Other forms of the calls that a backend refuses or gets wrong, in calls that it takes.

A form is a function on tensors. It is given the operator and the arguments of a call, and is traced in the
call's place. It may return ``NotImplemented`` to decline, and None for a result that it does not compute.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch.fx import Node

from exportslim.analysis.barriers import mark_barrier
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import dtype_of, is_tensor, name_of, operator_of, results_of, tensors_of
from exportslim.graph.tracing import Tracer
from exportslim.ops.families import is_reshape

Form: TypeAlias = Callable[..., Any]
Takes: TypeAlias = Callable[[Node], bool]

_NAME_AXES = ("mean", "sum", "amax", "amin", "any", "argmax", "argmin", "mm")
_DEEPEST = 3  # A form may lead to calls that need a form in turn.


class Rewriter:
    """Rewrites the calls of an edge program. Only there is it known what a partitioner will be shown.

    Args:
        takes: Whether the backend runs a call as it is.
        forms_of: The forms to try for a call, in order.
    """

    def __init__(self, context: Context, takes: Takes, forms_of: Callable[[Node], Sequence[Form]]):
        self._context, self._takes, self._forms_of, self._tracer = context, takes, forms_of, Tracer()

    def run(self) -> None:
        if self._context.editor.dialect is not Dialect.EDGE:
            return
        for node in self._context.candidates(self.needs_a_form):
            if not (forms := self._forms_of(node)):
                continue
            if replacements := self.built(node, forms):
                self.commit(replacements, f"wrote {name_of(node)} in operators that the backend takes")
            else:
                self._context.journal.skipped(node, "the backend takes no other form of it either")

    def needs_a_form(self, node: Node) -> bool:
        if not (operator_of(node) and tensors_of(node)) or self._context.costs.is_static(node):
            return False
        return not sizes.is_empty(tensors_of(node)[0].shape) and not self._takes(node)

    def built(self, node: Node, forms: Sequence[Form], depth: int = _DEEPEST) -> Mapping[Node, Node]:
        """Build the first form whose every piece is taken, and return what stands for each result."""
        used = {index: old for index, old in results_of(node).items() if old.users or old is node}
        for form in forms if depth else ():
            builder = self._context.builder(node)
            made = self._tracer.inline(builder, form, operator_of(node), *node.args, **node.kwargs)
            results = dict(enumerate(made if isinstance(made, list) else [made]))
            pairs: dict[Node, Any] = {old: results.get(index) for index, old in used.items()}
            fits = all(is_tensor(new) and dtype_of(new) == dtype_of(old) for old, new in pairs.items())
            if fits and (settled := self._settled(node, pairs, builder.created, depth)):
                return settled
            self._context.discard(builder.created)
        return {}

    def commit(self, replacements: Mapping[Node, Node], what: str) -> None:
        self._context.is_required = True
        for old, new in replacements.items():
            self._context.replace(old, new, what)

    def _settled(
        self, node: Node, pairs: dict[Node, Any], pieces: Sequence[Node], depth: int
    ) -> Mapping[Node, Node]:
        """Give a form to each piece that needs one. Return the results, or nothing if a piece has none."""
        for piece in pieces:
            # A reshape is free outside the delegate, and merges with its neighbours.
            if is_reshape(piece) or piece in self._context.editor.erased:
                continue
            if self.needs_a_form(piece):
                if not (inner := self.built(piece, self._forms_of(piece), depth - 1)):
                    return {}
                for old, new in inner.items():
                    self._context.editor.replace(old, new)
                pairs = {old: inner.get(new, new) for old, new in pairs.items()}
                self._context.discard(inner)
            elif name_of(piece) in (name_of(node), *_NAME_AXES) and not self._context.costs.is_static(piece):
                # Other passes would move it back to the axes that the backend refused.
                mark_barrier(piece, "the backend takes it in this form only", holds_strides=False)
        return pairs
