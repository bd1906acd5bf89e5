"""Attention as two products and a softmax, with its guard computed on the mask alone.

    attention(q, k, v, mask)    ->    softmax(q / s @ k.mT - penalty(mask)) @ v / divisor(mask)

Decomposed attention tests every score, so that a row with no key gives zeros and not NaN. No backend
takes that test. Here such a row has a finite penalty, and its result is divided by infinity. The penalty
and the divisor are shared by all layers, and vanish where the mask is constant. A hidden key has a huge
penalty whatever the rest of its row holds, so that a range analysis can prove that it has no weight.

Subtraction and division stand in for addition and multiplication, which a quantizer would annotate: an
infinite penalty has no scale.
"""

import itertools
import math

import torch
from torch.fx import Node

from exportslim.analysis.intervals import TRUE
from exportslim.analysis.ranges import Ranges
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import (
    arguments,
    bytes_of,
    dtype_of,
    is_tensor,
    name_of,
    rank_of,
    shape_of,
    source_of,
    value_of,
)
from exportslim.graph.spans import Span
from exportslim.ops.families import ATTENTION, CONJUNCTIONS, EXPANDS, is_reshape
from exportslim.ops.products import causal_mask

aten = torch.ops.aten

_HUGE = 2.0**126  # whose reciprocal is no denormal
_LARGE_MASK = 1024  # elements


def open_attention(context: Context) -> None:
    for node in context.candidates(lambda node: name_of(node) == ATTENTION):
        if obstacle := _obstacle(node):
            context.journal.skipped(node, f"attention keeps its guard: {obstacle}")
        else:
            context.replace(node, _opened(context.builder(node), node), "wrote attention without its guard")
    for node in context.candidates(lambda node: name_of(node) == "where"):
        if (softmax := _guarded_by(context, node)) and (opened := _unguarded(context, node, softmax)):
            context.replace(node, opened, "moved the guard of attention onto its mask")


def will_open(context: Context, attention: Node) -> bool:
    return "attention" in context.target.extra_passes and _obstacle(attention) is None


def _obstacle(attention: Node) -> str | None:
    args = arguments(attention)
    operands = [args[name] for name in ("query", "key", "value")]
    if dtype_of(attention) != torch.float32:
        return "its scores could overflow in this dtype"
    if any(sizes.is_empty(shape_of(x)) for x in operands) or len(set(map(rank_of, operands))) > 1:
        return "an operand is empty, or broadcasts"
    if args["is_causal"] and args["attn_mask"] is not None:
        return "it has two masks"
    scale = shape_of(args["query"])[-1] if args["scale"] is None else args["scale"]
    return None if isinstance(scale, int | float) and scale else "its scale is zero or dynamic"


def _opened(builder: Builder, attention: Node) -> Node:
    args, batch = arguments(attention), shape_of(attention)[:-2]
    query, key, value = (_for_each_head(builder, args[name], batch) for name in ("query", "key", "value"))
    *_, rows, depth = shape_of(query)
    divisor = math.sqrt(depth) if args["scale"] is None else 1 / args["scale"]
    query = builder.call(aten.div.Tensor, query, builder.scalar(divisor, like=query))
    scores, silencer = builder.matmul(query, builder.transpose(key)), None
    if args["is_causal"]:  # every row sees the first key
        visible = causal_mask(builder, Span(0, rows), shape_of(key)[-2], value_of(scores).device)
        scores = builder.call(
            aten.sub.Tensor, scores, _penalty(builder, builder.cast(visible, dtype_of(scores)))
        )
    elif args["attn_mask"] is not None:
        scores, silencer = _masked(builder, scores, args["attn_mask"])
    mixed = builder.matmul(builder.softmax(scores, -1), value)
    return builder.call(aten.div.Tensor, mixed, silencer) if silencer else mixed


def _for_each_head(builder: Builder, x: Node, batch: sizes.Shape) -> Node:
    """Return ``x`` broadcast, or repeated for each query head of its group. ``repeats`` then undoes that."""
    shape = shape_of(x)
    if batch and not sizes.is_one(shape[-3]) and not sizes.same(shape[-3], batch[-1]):
        grouped = builder.reshape(x, [*shape[:-2], 1, *shape[-2:]])
        repeated = builder.expand(grouped, [*shape[:-2], batch[-1] // shape[-3], *shape[-2:]])
        x = builder.reshape(repeated, [*shape[:-3], batch[-1], *shape[-2:]])
    return builder.expand(x, [*batch, *shape[-2:]])


def _masked(builder: Builder, scores: Node, mask: Node) -> tuple[Node, Node | None]:
    """Return the masked scores, and the divisor that silences each row without a key, if one can be."""
    mask = _unbroadcast(Ranges(builder.editor), mask)
    mask, one = builder.reshape(mask, shape_of(mask) or [1]), builder.scalar(1, like=scores)
    is_additive = dtype_of(mask).is_floating_point
    interval = Ranges(builder.editor).interval(mask) if is_additive else None
    if interval and interval.low > -math.inf:
        return builder.call(aten.sub.Tensor, scores, builder.call(aten.neg.default, mask)), None
    if is_additive and not interval and _is_a_bias(mask):
        return _biased(builder, scores, mask)
    visible = builder.call(aten.ne.Scalar, mask, -math.inf) if is_additive else mask
    any_visible = builder.call(aten.any.dim, visible, -1, True)
    has_key = builder.cast(any_visible, dtype_of(scores))
    if is_additive:
        huge = builder.scalar(_HUGE, like=scores)
        penalty = builder.call(aten.where.self, any_visible, builder.call(aten.neg.default, mask), huge)
    else:
        hidden = builder.call(aten.sub.Tensor, one, builder.cast(mask, dtype_of(scores)))
        penalty = builder.call(aten.div.Tensor, hidden, builder.scalar(1 / _HUGE, like=scores))
    return builder.call(aten.sub.Tensor, scores, penalty), builder.call(aten.div.Tensor, one, has_key)


def _is_a_bias(mask: Node) -> bool:
    """Return whether a mask has so many rows that testing each element outside the delegate would show."""
    return sizes.hinted_numel(shape_of(mask)[:-1]) > 1 and sizes.hinted_numel(shape_of(mask)) >= _LARGE_MASK


def _biased(builder: Builder, scores: Node, bias: Node) -> tuple[Node, Node]:
    """Return what ``_masked`` does, with one test for each row. A row with no key is made finite."""
    call, top = builder.call, builder.call(aten.amax.default, bias, [-1], True)
    has_key = call(aten.ne.Scalar, top, -math.inf)
    least = call(aten.where.self, has_key, *(builder.scalar(x, like=bias) for x in (-math.inf, -_HUGE)))
    penalty = call(aten.neg.default, call(aten.maximum.default, bias, least))
    # The clamp gives one, or NaN for a row that holds one, which a backend's maximum may have dropped.
    one = call(aten.clamp.default, top, 1, 1)
    silencer = call(aten.where.self, has_key, one, builder.scalar(math.inf, like=bias))
    return call(aten.sub.Tensor, scores, penalty), silencer


def _unbroadcast(ranges: Ranges, mask: Node) -> Node:
    """Return the mask from before it was repeated for each query, by an expand or an ``and`` with true."""
    if name_of(mask) in EXPANDS:
        return _unbroadcast(ranges, source_of(mask))
    if name_of(mask) in CONJUNCTIONS and dtype_of(mask) == torch.bool:
        for always, other in itertools.permutations(filter(is_tensor, mask.all_input_nodes), 2):
            if dtype_of(other) == torch.bool and ranges.interval(always) == TRUE:
                return _unbroadcast(ranges, other)
    return mask


def _penalty(builder: Builder, visible: Node) -> Node:
    """Return zero for a one and infinity for a zero, in arithmetic, since no backend takes a ``where``."""
    one = builder.scalar(1, like=visible)
    return builder.call(aten.sub.Tensor, builder.call(aten.div.Tensor, one, visible), one)


# ---- in a program that is decomposed already


def _guarded_by(context: Context, where: Node) -> Node | None:
    """Return the softmax in ``where(~any(~(x == -inf), -1), 0, softmax(x, -1))``."""
    if len(where.args) != 3 or not all(map(is_tensor, where.args)):
        return None
    test, zeros, softmax = arguments(where).values()
    if name_of(softmax) != "_softmax" or not _names_the_last_axis(softmax) or not _is_zeros(context, zeros):
        return None
    for name in ("logical_not", "any", "logical_not", "eq"):
        if name_of(test) != name or (name == "any" and not _names_the_last_axis(test)):
            return None
        args, test = arguments(test), source_of(test)
        if not args.get("keepdim", True) or args.get("other", -math.inf) != -math.inf:
            return None
    alike = sizes.same_shape(shape_of(where), shape_of(softmax)) and dtype_of(where) == torch.float32
    return softmax if alike and test is source_of(softmax) and context.is_free(softmax) else None


def _names_the_last_axis(node: Node) -> bool:
    return arguments(node).get("dim") in (-1, rank_of(source_of(node)) - 1)


def _is_zeros(context: Context, x: Node) -> bool:
    if (constant := context.editor.constant(x)) is not None:
        return not constant.any()
    return name_of(x) in ("full", "full_like") and arguments(x)["fill_value"] == 0


def _unguarded(context: Context, where: Node, softmax: Node) -> Node | None:
    """Return the softmax with its guard moved onto the mask, if it can be.

    Only a product's scores are taken to be finite.
    """
    scores = source_of(softmax)
    if _is_product(scores):
        return softmax
    if name_of(scores) != "add" or arguments(scores)["alpha"] != 1 or not context.is_free(scores):
        return None
    product, mask, _ = arguments(scores).values()
    if not (_is_product(product) and is_tensor(mask) and bytes_of(product) == bytes_of(where)):
        return None
    builder = context.builder(where)
    masked, silencer = _masked(builder, product, mask)
    weights = builder.softmax(masked, -1)
    return builder.call(aten.div.Tensor, weights, silencer) if silencer else weights


def _is_product(x: Node) -> bool:
    while is_reshape(x):
        x = source_of(x)
    return name_of(x) in ("bmm", "mm")
