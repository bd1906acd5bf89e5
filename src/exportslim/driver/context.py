"""What a pass works with: the editor, the target's costs, and what must be left alone."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from torch.fx import Node

from exportslim.analysis.barriers import DYNAMIC_PARAMETERS, barrier_of, mark_barrier, mark_barriers
from exportslim.analysis.costs import Costs
from exportslim.backends.target import Target
from exportslim.driver.cleanup import erase_unused
from exportslim.errors import PassError
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import flow_of
from exportslim.graph.editor import Editor
from exportslim.graph.journal import Note, label_of, source_line_of
from exportslim.graph.nodes import (
    bytes_of,
    is_getitem,
    name_of,
    operands_of,
    operator_of,
    output_node,
    source_of,
)
from exportslim.ops import AxisRule, effects, rule_of
from exportslim.ops.families import SLICES
from exportslim.ops.half import is_widening
from exportslim.ops.qdq import is_dequantize
from exportslim.ops.quantized import per_token
from exportslim.ops.rule import Rule
from exportslim.ops.sites import Site, sites_of

_log = logging.getLogger(__name__)

_MOST_ROUNDS = 24


@contextlib.contextmanager
def blamed_on(pass_name: str, editor: Editor) -> Iterator[None]:
    """Name the pass and the node in hand, should the pass fail."""
    editor.focus = None
    try:
        yield
    except Exception as error:
        node = editor.focus
        place = f" at node {node.name} ({label_of(node)}) {source_line_of(node)}".rstrip() if node else ""
        raise PassError(
            f"The pass {pass_name!r} failed{place}: {type(error).__name__}: {error}\n"
            "This is a bug in exportslim, or in a rule or target given to it."
        ) from error


class Context:
    def __init__(self, editor: Editor, target: Target, trusted: Iterable[object] = ()):
        self.editor, self.target, self.journal = editor, target, editor.journal
        self.costs = Costs(editor, target.cost)
        self.trusted = frozenset(trusted)  # operators that the caller vouches are pure
        self.removed_copies: dict[Node, list[Note]] = {}  # by what they copied
        self.is_required = False  # set by a rewrite that the backend needs, whatever the run costs
        self.left_work = False  # set by a last step that adds what the passes should see
        self.size_limit = 0.0  # on the bytes of all constants
        self.extra_rules: Mapping[object, Rule] = {}
        self.can_cross: Callable[[Node], bool] | None = None  # for slices and layouts
        for module in editor.modules():
            mark_barriers(editor, module.graph, self.trusted)
        if can_rewrite := target.can_rewrite:
            for node in editor.nodes():
                if node.op == "call_function" and not is_getitem(node) and not can_rewrite(node):
                    mark_barrier(node, "the target forbids changing it")

    def running(self, pass_name: str) -> contextlib.AbstractContextManager[None]:
        self.journal.begin(pass_name)
        return blamed_on(pass_name, self.editor)

    def until_stable(self, *passes: Callable[["Context"], None], stable: int = 0) -> None:
        """Run the passes in turn until each has seen the graph as it ends up. The last ``stable`` have."""
        # Every rewrite lowers the cost or the number of nodes, so only a faulty cost could reach the bound.
        idle = stable
        for rewrite in itertools.islice(itertools.cycle(passes), _MOST_ROUNDS * len(passes)):
            if idle == len(passes):
                break
            changes = len(self.journal.changes)
            self.costs.forget()
            rewrite(self)
            idle = idle + 1 if len(self.journal.changes) == changes else 0
        if idle < len(passes):
            self.gave_up(f"the passes still changed the graph after {_MOST_ROUNDS} rounds")

    def gave_up(self, why: str) -> None:
        """Record that a loop stopped short of its fixpoint. The graph is right, but may not be the best."""
        _log.warning("Stopped short of a fixpoint: %s", why)
        self.journal.begin("fixpoint")
        self.journal.skipped(output_node(self.editor.module.graph), f"{why}, so more may be gained")

    # ---- what may change

    @property
    def room(self) -> float:
        """The bytes of constants that may still be added."""
        return self.size_limit - self.editor.signature.stored_bytes if self.editor.signature else 0

    def has_room_to_change(self, weight: Node) -> bool:
        """Whether the budget allows a changed form of the weight.

        A weight that others read too stays, and so its changed form needs room of its own.
        """
        stored = source_of(weight) if is_dequantize(weight) or is_widening(weight) else weight
        return not (self._is_shared(weight) or self._is_shared(stored)) or bytes_of(stored) <= self.room

    def _is_shared(self, node: Node) -> bool:
        readers = self.editor.readers(self.editor.outermost(node))
        return len(list(itertools.islice(readers, 2))) > 1

    def is_pure(self, node: Node) -> bool:
        if effects.is_pure(node):
            return True
        vouched_for = not effects.is_known(node) and bool(self.trusted & {node.target, operator_of(node)})
        return vouched_for and not (effects.written_by(node) or effects.is_random(node))

    def is_free(self, node: Node) -> bool:
        """Whether a pass may compute the node's value in any other way."""
        return barrier_of(node) is None

    def rule(self, node: Node) -> AxisRule | str:
        """Return the node's axis rule, or why passes cannot use one."""
        if barrier := barrier_of(node):
            return barrier.reason
        if node.op == "placeholder" or is_getitem(node) or flow_of(node):
            return AxisRule({}, [])
        if self.can_cross and name_of(node) not in SLICES and not self.can_cross(node):
            return "the backend forbids crossing it"
        extra = self.extra_rules.get(operator_of(node))
        if (rule := (extra or rule_of)(node)) is None:
            return f"{label_of(node)} has no axis rule"
        if not self.editor.has_external_weights:
            return rule
        # A backend takes such a weight by name, and only where its layer reads it directly.
        return rule.leaving_alone({use.slot: x for use, x in operands_of(node) if self.costs.is_external(x)})

    def sites(self, opens_per_token: bool = False) -> list[Site]:
        """Return every site. A pass that keeps the steps of dynamic quantization together may open them."""

        def find(node: Node) -> AxisRule | str:
            self.editor.focus = node
            barrier = barrier_of(node)
            may_open = opens_per_token and (barrier is None or barrier.reason == DYNAMIC_PARAMETERS)
            return (may_open and per_token(node)) or self.rule(node)

        return list(sites_of(self.editor.module, find))

    def candidates(self, wanted: Callable[[Node], object]) -> Iterator[Node]:
        """Yield the free nodes of a kind, in order.

        The pass may replace the one in hand and any before it.
        """
        return (node for node in self.editor.nodes() if wanted(node) and node.users and self.is_free(node))

    # ---- changing

    def builder(self, before: Node, origin: Node | None = None) -> Builder:
        return Builder(self.editor, before, origin)

    def replace(self, old: Node, new: Node, what: str) -> Note:
        note = self.journal.changed(old, what)
        self.editor.replace(old, new)
        self.discard([old])
        return note

    def discard(self, nodes: Iterable[Node]) -> None:
        """Erase those that nothing uses, and then whatever only they used."""
        erase_unused(self.editor, nodes, self.is_pure)

    def replace_if_cheaper(
        self, replacements: Mapping[Node, Node], created: Sequence[Node], what: str, or_equal: bool = False
    ) -> bool:
        """Keep nodes built on trial if they cost less than those that they make dead, or else erase them.

        Return whether they were kept.
        """
        kept = self._needed_by(replacements.values(), created)
        self.discard(node for node in created if node not in kept)
        dying = self._dying_with(replacements)
        after, before = (sum(map(self.costs.after_folding, nodes)) for nodes in (kept, dying))
        cheaper = after < before or (or_equal and after == before)
        if cheaper:
            self.journal.changed(next(iter(replacements)), what)
            for old, new in replacements.items():
                self.editor.replace(old, new)
        self.discard(replacements if cheaper else kept)
        return cheaper

    @staticmethod
    def _needed_by(results: Iterable[Node], created: Sequence[Node]) -> dict[Node, None]:
        wanted = set(results)
        needed: list[Node] = []
        for node in reversed(created):
            if node in wanted:
                needed.append(node)
                wanted.update(node.all_input_nodes)
        return dict.fromkeys(reversed(needed))

    def _dying_with(self, replacements: Mapping[Node, Node]) -> dict[Node, None]:
        dying, living = dict.fromkeys(replacements), set(replacements.values())
        waiting = list(dying)
        while waiting:
            for source in waiting.pop().all_input_nodes:
                unused = source not in living and all(user in dying for user in source.users)
                if source not in dying and unused and source.op.startswith("call") and self.is_pure(source):
                    dying[source] = None
                    waiting.append(source)
        return dying
