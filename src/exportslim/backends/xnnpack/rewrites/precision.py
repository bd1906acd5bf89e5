"""Casts that PyTorch's kernels make inside, written out so that XNNPACK can run what is between them.

attention(q, k, v)    ->    attention(q.float(), k.float(), v.float()).half()
x * mask              ->    x * mask.float()
"""

from collections.abc import Callable

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.rewrites.forms import Form, apply_forms, computes_floats
from exportslim.driver.context import Context
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, tensors_of

_PROMOTING = ("add", "sub", "mul", "div", "maximum", "minimum")


def widen_attention(context: Context) -> None:
    """Scores overflow in float16, so the pass ``attention`` takes only float32."""
    widen(context, lambda node: name_of(node) == "scaled_dot_product_attention")


def widen(context: Context, wanted: Callable[[Node], bool]) -> None:
    """Compute these calls in float32 where they are in float16."""
    for node in context.candidates(wanted):
        if dtype_of(node) == torch.float16:
            builder = context.builder(node)
            wide = builder.cast(_widened(builder, node), torch.float16)
            context.replace(node, wide, f"computed {name_of(node)} in float32, as PyTorch does")


def in_single_precision(form: Form) -> Form:
    """Return a form that also takes a float16 call, by computing it in float32."""

    def widening(context: Context, builder: Builder, node: Node) -> Node | None:
        if tensors_of(node)[0].dtype == torch.float32:
            return form(context, builder, node)
        result = form(context, builder, _widened(builder, node))
        if result is None:
            context.discard(builder.created)
        return result and builder.cast(result, torch.float16)

    return widening


def promote_operands(context: Context) -> None:
    apply_forms(
        context, dict.fromkeys(_PROMOTING, _promoted), "cast the operands of {} first", computes_floats
    )


def _widened(builder: Builder, node: Node) -> Node:
    halves = {name: x for name, x in arguments(node).items() if is_tensor(x) and dtype_of(x) == torch.float16}
    return builder.rebuild(node, {name: builder.cast(x, torch.float32) for name, x in halves.items()})


def _promoted(context: Context, builder: Builder, node: Node) -> Node | None:
    integers = {
        name: x for name, x in arguments(node).items() if is_tensor(x) and not dtype_of(x).is_floating_point
    }
    if not integers:
        return None
    return builder.rebuild(node, {name: builder.cast(x, dtype_of(node)) for name, x in integers.items()})
