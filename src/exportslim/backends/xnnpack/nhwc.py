"""Convolution, pooling and resampling on channels-last tensors, which is how XNNPACK runs them.

    conv(x)    ->    xnnpack.convolution(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

With the permutes in the graph, the pass ``layout`` chooses for all of it at once: they cancel against each
other and against the model's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.backends.delegate import note_refusal
from exportslim.backends.xnnpack.emitter import can_reshape
from exportslim.backends.xnnpack.operators.filters import unquantized
from exportslim.backends.xnnpack.operators.quantized import DEQUANTIZE, QUANTIZE
from exportslim.backends.xnnpack.rewrites.convolutions import on_a_column
from exportslim.driver.context import Context
from exportslim.graph import private, sizes, strides
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    arguments,
    is_tensor,
    name_of,
    rank_of,
    results_of,
    shape_of,
    source_of,
    value_of,
)
from exportslim.ops.rule import AxisRule, rule_for
from exportslim.ops.work import count_as

aten = torch.ops.aten

Select = Callable[[Node, Editor], object]  # It returns a reason where the delegate refuses the call.

TO_NHWC, TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_AT_BOUNDARY = "exportslim_nhwc_boundary"
_ACTIVATIONS = ("relu", "relu6", "hardtanh", "clamp")

_library = torch.library.Library("xnnpack", "FRAGMENT")


def define(schema: str, compute: Callable[..., Tensor], fake: Callable[..., Tensor], counts_as: str) -> Any:
    """Return a new operator on channels-last images, which only the delegate runs and no pass crosses."""
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xnnpack::{name}", fake, lib=_library)
    rule_for(f"xnnpack::{name}")(
        lambda node: AxisRule({next(iter(arguments(node))): [None] * 4}, [[None] * 4])
    )
    count_as(f"xnnpack::{name}", counts_as)
    return getattr(torch.ops.xnnpack, name).default


def _define(operator: Any) -> Any:
    """Return an operator with the same arguments, whose first one and whose result are channels-last."""
    schema = str(private.schema_of(operator))
    name = operator.overloadpacket.__name__

    def compute(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = operator(x.permute(TO_NCHW).contiguous(), *args, **kwargs)
        return result.permute(TO_NHWC).clone(memory_format=torch.contiguous_format)

    return define(name + schema[schema.index("(") :], compute, compute, counts_as=name)


_OPERATORS = {
    "convolution": _define(aten.convolution.default),
    "max_pool2d_with_indices": _define(aten.max_pool2d.default),
    "avg_pool2d": _define(aten.avg_pool2d.default),
    "upsample_bilinear2d": _define(aten.upsample_bilinear2d.vec),
    "upsample_nearest2d": _define(aten.upsample_nearest2d.vec),
}
_OPERATORS["_adaptive_avg_pool2d"] = _OPERATORS["avg_pool2d"]
WINDOWS = frozenset(_OPERATORS)


def resizes_to_a_dynamic_size(node: Node) -> bool:
    """Return whether a resize needs a size that XNNPACK can neither be given nor infer."""
    if not name_of(node).startswith("upsample") or sizes.is_static(*shape_of(node)[2:]):
        return False
    return "bilinear" in name_of(node) or not can_reshape(shape_of(node))


def to_channels_last(context: Context, select: Select) -> None:
    for node in context.candidates(lambda node: name_of(node) in WINDOWS):
        if refusal := _convert(context, node, select):
            context.journal.skipped(node, refusal)
            note_refusal(node, refusal)


def _convert(context: Context, node: Node, select: Select) -> str | None:
    """Returns why XNNPACK cannot take the call, if it cannot."""
    results, x = results_of(node), source_of(node)
    if set(results) != {0}:
        return "XNNPACK gives only its first result"
    if rank_of(x) not in (3, 4) or sizes.is_empty(shape_of(x)):
        return "XNNPACK's windows slide over two axes of a tensor with elements"
    builder = context.builder(node)
    if (rest := _planar_arguments(builder, node)) is None:
        return "its windows differ in size, or overlap"
    is_line = name_of(node) == "convolution" and rank_of(x) == 3
    order = TO_NHWC if rank_of(x) == 4 else [0, 2, 1] if is_line else [1, 2, 0]

    def enter(planes: Node) -> Node:
        moved = builder.permute(planes, order)
        *outer, channels = shape_of(moved)
        return builder.reshape(moved, [*outer, 1, channels] if is_line else [1, *outer, channels][-4:])

    result = builder.call(_OPERATORS[name_of(node)], _through_conversions(builder, x, enter), *rest)
    if isinstance(refusal := select(result, context.editor), str):
        context.discard(builder.created)
        return refusal
    last = results[0]
    for follower in _way_to_quantize(last):
        result, last = builder.rebuild(follower, {next(iter(arguments(follower))): result}), follower
    result = builder.reshape(result, [shape_of(last)[dim] for dim in order])
    result = builder.permute(result, [order.index(dim) for dim in range(len(order))])
    context.replace(last, result, f"ran {name_of(node)} channels-last")
    context.is_required = True
    return None


def _planar_arguments(builder: Builder, node: Node) -> list[Any] | None:
    """Return the arguments after the first, for the operator on two spatial axes."""
    args, name, shape = arguments(node), name_of(node), shape_of(source_of(node))
    if name == "_adaptive_avg_pool2d":
        kernel = [sizes.quotient(old, new) for old, new in zip(shape[-2:], shape_of(node)[-2:], strict=True)]
        return [kernel, kernel] if all(isinstance(size, int) for size in kernel) else None
    if "scales_h" in args:
        scales = [args["scales_h"], args["scales_w"]]
        corners = [args["align_corners"]] if "align_corners" in args else []
        return [args["output_size"], *corners, None] if scales == [None, None] else None
    if name == "convolution" and len(shape) == 3:
        args |= on_a_column(builder, node)
    return list(args.values())[1:]


def _through_conversions(builder: Builder, x: Node, move: Callable[[Node], Node]) -> Node:
    """Return ``move(x)``, with the movement outside the QDQ pattern that ``x`` may start."""
    if (floats := unquantized(x, axes=3)) is not None and "per_tensor" in name_of(x):
        codes = source_of(x)
        chooser = builder.rebuild(source_of(arguments(codes)["scale"]), {"input": (moved := move(floats))})
        parameters = {"scale": builder.result(chooser, 0), "zero_point": builder.result(chooser, 1)}
        return builder.rebuild(
            x, {"input": builder.rebuild(codes, {"input": moved, **parameters}), **parameters}
        )
    if name_of(x) == DEQUANTIZE and len(x.all_input_nodes) == 1:
        return builder.rebuild(x, {"input": move(source_of(x))})
    return move(x)


def _way_to_quantize(result: Node) -> list[Node]:
    """Return the activations and the quantize that end a QDQ pattern, if the result is inside one."""
    way = [result]
    while len(way[-1].users) == 1 and len((user := next(iter(way[-1].users))).all_input_nodes) == 1:
        if name_of(user) == QUANTIZE:
            return [*way[1:], user]
        if name_of(user) not in _ACTIVATIONS:
            break
        way.append(user)
    return []


# ---- tensors that enter or leave the program channels-last


def expose_boundary_formats(editor: Editor) -> None:
    """Show the pass ``layout`` that such a tensor costs nothing in NHWC, and a transpose in NCHW.

    Its copy gets two permutes that cancel. The one next to the copy must stay, and the delegate's boundary
    absorbs it.
    """
    for copy in list(editor.module.graph.nodes):
        if name_of(copy) != "clone" or not is_tensor(copy) or rank_of(copy) != 4:
            continue
        enters, leaves = (strides.is_channels_last(value_of(x)) for x in (source_of(copy), copy))
        if enters and not leaves and source_of(copy).op == "placeholder":
            readers, builder = list(copy.users), Builder(editor, copy.next, copy)
            outer = builder.call(aten.permute.default, copy, TO_NHWC)
            inner = builder.call(aten.permute.default, outer, TO_NCHW)
            for reader in readers:
                reader.replace_input_with(copy, inner)
        elif leaves and all(user.op == "output" for user in copy.users):
            builder = Builder(editor, copy)
            outer = builder.call(
                aten.permute.default, builder.call(aten.permute.default, source_of(copy), TO_NHWC), TO_NCHW
            )
            copy.update_arg(0, outer)
        else:
            continue
        outer.meta[_AT_BOUNDARY] = True


def is_at_boundary(node: Node) -> bool:
    return _AT_BOUNDARY in node.meta
