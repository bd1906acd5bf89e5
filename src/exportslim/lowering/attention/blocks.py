"""Attention over a dynamic number of queries, as a loop over blocks of them.

    softmax(q @ k.mT + mask(rows)) @ v    ->    for block in blocks(rows):
                                                    out[block] = softmax(q[block] @ k.mT + mask(block)) @ v

Memory is planned for the longest call, where the mask alone can take gigabytes. Tiles that are written out
one by one would be too many, and a short call would pay for them all.
"""

import functools
import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, GraphModule, Node

from exportslim.analysis.attention import Attention, attention_around
from exportslim.analysis.axes import Factor, counterparts, mixes_positions, site_with_rule
from exportslim.driver.cleanup import erase_unused
from exportslim.graph import sizes
from exportslim.graph.builder import Builder, provenance_of
from exportslim.graph.copying import attach
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    dtype_of,
    is_tensor,
    name_of,
    output_node,
    placeholders,
    rank_of,
    shape_of,
    source_of,
    value_of,
)
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering.sizes.bounds import planned_elements, planned_size
from exportslim.lowering.sizes.windows import size_from
from exportslim.ops.families import EXPANDS, PERMUTES, is_reshape
from exportslim.ops.sites import Port, Site

aten = torch.ops.aten

_MOST_SCORES = 8 << 20  # of one head, at the sizes that memory is planned for
_SCORES_OF_A_BLOCK = 4 << 20
_FEWEST_ROWS, _MOST_ROWS = 32, 256
_SHORTEST = 2  # Torch asks of many a size whether it is one, so a block of one row repeats it.


def too_long(graph: Graph) -> list[Attention]:
    """Return the attentions whose dynamic number of queries can make too many scores."""
    attentions = filter(None, map(attention_around, graph.nodes))
    return [each for each in attentions if _queries_of(each) and most_scores(each) > _MOST_SCORES]


def most_scores(attention: Attention) -> int:
    """Return the number of scores of one head in the longest call."""
    queries = _queries_of(attention)
    return planned_elements([queries[0], attention.length]) if queries else 0


def loop_over_queries(editor: Editor, attentions: Iterable[Attention]) -> None:
    editor.journal.begin("attention")
    masks: dict[Node, tuple[Size, int]] = {}
    for attention in attentions:
        editor.focus, queries = attention.softmax, _queries_of(attention)
        assert queries
        (count, factor), inside = queries, _quadratic(attention)
        step = min(max(_SCORES_OF_A_BLOCK // planned_elements([attention.length]), _FEWEST_ROWS), _MOST_ROWS)
        editor.journal.changed(attention.softmax, f"ran attention in a loop over blocks of {step} queries")
        _Loop(editor, attention.mix.node, factor, count, step, inside).replace_root()
        masks |= {x: (count, step) for x in inside if x not in editor.erased}
    # The test for a row with no key reads the whole mask too. It gets one loop for all the layers.
    for reader in [x for x in editor.module.graph.nodes if x not in masks and name_of(x) == "any"]:
        if (mask := source_of(reader)) in masks:
            count, step = masks[mask]
            for dim in [dim for dim, size in enumerate(shape_of(reader)) if sizes.same(size, count)][:1]:
                _Loop(editor, reader, Factor(dim), count, step, {reader, *masks}).replace_root()


def _queries_of(attention: Attention) -> tuple[Size, Factor] | None:
    """Return the dynamic number of queries, and where they lie in the result."""
    rows = attention.factors[attention.stacked :]
    dynamic = [
        dim for dim, size in enumerate(rows) if not sizes.is_static(size) and not sizes.depends_on_data(size)
    ]
    if not dynamic or (planned_size(rows[dynamic[-1]]) or 0) <= _MOST_ROWS:
        return None
    axis = rank_of(attention.mix.node) - (1 if attention.mix.is_transposed else 2)
    return rows[dynamic[-1]], Factor(axis, sizes.product(rows[dynamic[-1] + 1 :]))


def _quadratic(attention: Attention) -> list[Node]:
    """Return the calls that go into the loop: the last product, and all with an element for each score."""
    factors = {attention.queries.node, attention.keys.node, attention.values.node}
    found, waiting = {attention.mix.node}, [attention.mix.node]
    while waiting:
        for x in set(filter(is_tensor, waiting.pop().all_input_nodes)) - found - factors:
            if x.op == "call_function" and planned_elements(shape_of(x)) >= most_scores(attention):
                found.add(x)
                waiting.append(x)
    return sorted(found)


class _Loop:
    """A ``while_loop`` whose carries are the first row of a block, and the result so far."""

    def __init__(
        self, editor: Editor, root: Node, factor: Factor, count: Size, step: int, quadratic: Collection[Node]
    ):
        self._editor, self._root, self._factor, self._count, self._step = editor, root, factor, count, step
        self._quadratic = quadratic
        self._outside = outside = Builder(editor, root)
        self._every = outside.call(aten.arange.start_step, 0, count, 1, dtype=torch.int64)
        start = outside.call(aten.full.default, [], 0, dtype=torch.int64)
        blank = outside.call(aten.full.default, self._split(root, factor, count), 0, dtype=dtype_of(root))
        self._call, (self._test, self._body) = _empty_loop(editor, root, [start, blank])
        self._inside = functools.cache(self._rebuilt)

    def replace_root(self) -> None:
        self._editor.hand_down(self._every, self._test.before.graph)
        start = placeholders(self._test.before.graph)[0]
        self._test.before.args = (self._test.call(aten.lt.Scalar, start, self._count),)

        body, call = self._body, self._body.call
        every = self._editor.hand_down(self._every, body.before.graph)
        start, so_far = placeholders(body.before.graph)[:2]
        left = call(aten.add.Scalar, call(aten.neg.default, start), self._count)
        self._rows = size_from(
            body, call(aten.clamp.default, left, _SHORTEST, self._step), _SHORTEST, self._step
        )
        rows = call(aten.add.Tensor, call(aten.arange.start_step, 0, self._rows, 1, dtype=torch.int64), start)
        self._block = call(aten.clamp.default, rows, None, self._count - 1)
        block = self._inside(self._root, self._factor)
        block = body.reshape(block, self._split(self._root, self._factor, self._rows))
        offset = call(aten.sub.Tensor, every, start)
        is_new = call(
            aten.logical_and.default,
            call(aten.ge.Scalar, offset, 0),
            call(aten.lt.Scalar, offset, self._step),
        )
        sources = call(aten.where.self, is_new, call(aten.add.Scalar, offset, self._count), every)
        updated = call(aten.index_select.default, body.cat([so_far, block], 1), 1, sources)
        body.before.args = ((call(aten.add.Scalar, start, self._step), updated),)
        result = self._outside.call(operator.getitem, self._call, 1)
        self._editor.replace(self._root, self._outside.reshape(result, shape_of(self._root)))
        erase_unused(self._editor, [self._root])

    def _rebuilt(self, x: Node, factor: Factor | None) -> Node:
        """Return a tensor in the body: the block of it along a factor, or all of it."""
        site, body = site_with_rule(x), self._body
        if site and (found := self._operands_inside(site, factor)) is not None:
            operands = [self._inside(port.node, found.get(port)) for port in site.inputs]
            return site.rebuild(body, operands, {}, [self._in_block(x, factor)])[0]
        whole = self._editor.hand_down(x, body.before.graph)
        if factor is None:
            return whole
        rows = body.call(
            aten.index_select.default,
            body.reshape(whole, self._split(x, factor, self._count)),
            1,
            self._block,
        )
        return body.reshape(rows, self._in_block(x, factor))

    def _operands_inside(self, site: Site, factor: Factor | None) -> dict[Port, Factor] | None:
        """Return each operand's factor if the call belongs in the body, or None if it stays outside."""
        node = site.node
        reads_a_size = not all(map(is_tensor, node.all_input_nodes)) and not (
            is_reshape(node) or site.rule.shape
        )
        if not is_tensor(node) or reads_a_size:
            return None
        if factor is None:  # Keys and values are moved inside, once they are bounded.
            return {} if is_reshape(node) or name_of(node) in PERMUTES | EXPANDS else None
        (result,) = site.outputs
        if mixes_positions(site, result.own_labels[factor.dim]) or node not in self._quadratic:
            return None
        found = dict(counterparts(site, result, factor, self._count))
        return found if found or not is_reshape(node) else None

    def _split(self, x: Node, factor: Factor, rows: Size) -> Shape:
        """Return three sizes: of what lies before the factor, of so many rows, and of what lies after."""
        shape = shape_of(x)
        before = [*shape[: factor.dim], sizes.quotient(shape[factor.dim], factor.stride * self._count)]
        return [sizes.product(before), rows, sizes.product([factor.stride, *shape[factor.dim + 1 :]])]

    def _in_block(self, x: Node, factor: Factor | None) -> Shape:
        shape = shape_of(x)
        if factor:
            shape[factor.dim] = sizes.product([sizes.quotient(shape[factor.dim], self._count), self._rows])
        return shape


def _empty_loop(editor: Editor, before: Node, carries: list[Node]) -> tuple[Node, list[Builder]]:
    """Return a loop that does nothing yet, and builders at the ends of its test and its body."""
    graphs = [Graph(), Graph()]
    for graph in graphs:
        for carry in carries:
            inside = graph.placeholder("carry")
            inside.target, inside.meta["val"] = inside.name, value_of(carry)
        graph.output(())
    with before.graph.inserting_before(before):
        bodies = [before.graph.get_attr(attach(editor.module, "body", GraphModule({}, x))) for x in graphs]
        call = before.graph.call_function(torch.ops.higher_order.while_loop, (*bodies, tuple(carries), ()))
    call.meta = provenance_of(before) | {"val": tuple(map(value_of, carries))}
    editor.adopt_bodies(editor.module)
    return call, [Builder(editor, output_node(graph), before) for graph in graphs]
