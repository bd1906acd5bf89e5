"""Norms as means and elementwise operators, and means as products for ExecuTorch's partitioner.

    layer_norm(x)    ->    d = x - mean(x); d * rsqrt(mean(d * d) + eps) * weight + bias
    x.mean(-1)       ->    x @ full((n, 1), 1 / n)

The variance is taken of the centred values, so a large mean cancels nothing.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch.fx import Node

from exportslim.analysis.index_maps import only_moves
from exportslim.backends.xnnpack.rewrites.forms import Form, apply_forms, computes_floats
from exportslim.backends.xnnpack.rewrites.precision import in_single_precision
from exportslim.backends.xnnpack.subgraph import is_short_sum
from exportslim.driver.batch_norms import AFFINE_MAPS, folded_layer, layer_before
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.ops.elementwise import named_axes

aten = torch.ops.aten

BATCH_NORM = "_native_batch_norm_legit_no_training"
_WHAT = "wrote {} as operators that the delegate takes"


def decompose_norms(context: Context) -> None:
    """The pass for our own delegate, which takes any mean."""
    apply_forms(
        context, {BATCH_NORM: _folded}, "folded a batch norm into the weights before it", computes_floats
    )
    apply_forms(
        context,
        dict.fromkeys(AFFINE_MAPS, _folded),
        "folded {} into the convolution before it",
        computes_floats,
    )
    forms: dict[str, Form] = {
        BATCH_NORM: _batch_norm,
        "_native_batch_norm_legit": _norm_of_each_channel,
        "native_layer_norm": _layer_norm,
        "native_group_norm": _group_norm,
        "var": _variance,
    }
    apply_forms(
        context, {name: in_single_precision(form) for name, form in forms.items()}, _WHAT, computes_floats
    )


def rewrite_norms(context: Context) -> None:
    """The pass for ExecuTorch's partitioner, which takes only the mean of a plane."""
    forms: dict[str, Form] = {
        "native_layer_norm": functools.partial(_layer_norm, by_products=True),
        "native_group_norm": _group_norm,
        "mean": _reduction,
        "sum": _reduction,
    }
    apply_forms(context, forms, _WHAT)


def is_statistic_of_a_norm(mean: Node) -> bool:
    """Whether minus infinity in place of a NaN in this mean would lead to NaN all the same.

    As a variance it goes under a root. As a centre it makes values infinite, whose variance is then NaN.
    """

    def is_under_root(node: Node) -> bool:
        return name_of(node) == "add" and all(name_of(user) == "rsqrt" for user in _readers(node))

    def is_normalized(node: Node) -> bool:
        others = [
            user for user in _readers(node) if name_of(user) != "mul" or user.args[0] is not user.args[1]
        ]
        return name_of(node) == "sub" and all(name_of(x) == "mul" and _has_root_factor(x) for x in others)

    return all(is_under_root(user) or is_normalized(user) for user in _readers(mean))


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if only_moves(user) else [user]


def _has_root_factor(node: Node) -> bool:
    return any(name_of(x) == "rsqrt" or (only_moves(x) and _has_root_factor(x)) for x in node.all_input_nodes)


# ---- norms


def _folded(context: Context, builder: Builder, norm: Node) -> Node | None:
    if (layer := layer_before(norm)) is None or not context.is_free(layer):
        return None
    has_room = name_of(norm) in ("add", "sub") or context.has_room_to_change(arguments(layer)["weight"])
    return folded_layer(builder, norm) if has_room else None


def _batch_norm(context: Context, builder: Builder, norm: Node) -> Node:
    args, x = arguments(norm), source_of(norm)
    scale = builder.call(aten.rsqrt.default, builder.call(aten.add.Tensor, args["running_var"], args["eps"]))
    if args["weight"] is not None:
        scale = builder.call(aten.mul.Tensor, scale, args["weight"])
    shift = builder.call(aten.neg.default, builder.call(aten.mul.Tensor, args["running_mean"], scale))
    if args["bias"] is not None:
        shift = builder.call(aten.add.Tensor, shift, args["bias"])
    scaled = builder.call(aten.mul.Tensor, x, builder.reshape(scale, _by_channel(x)))
    return builder.call(aten.add.Tensor, scaled, builder.reshape(shift, _by_channel(x)))


def _norm_of_each_channel(context: Context, builder: Builder, norm: Node) -> Node | None:
    """This is a batch norm without running statistics, which is what an instance norm decomposes into."""
    x = source_of(norm)
    if "running_mean" in arguments(norm):
        return None
    return _normalized(
        builder, norm, x, lambda y: _mean(builder, y, [0, *range(2, rank_of(x))]), _by_channel(x)
    )


def _layer_norm(context: Context, builder: Builder, norm: Node, by_products: bool = False) -> Node | None:
    x, shape = source_of(norm), arguments(norm)["normalized_shape"]
    axes = list(range(rank_of(x)))[-len(shape) :]
    if not by_products:
        return _normalized(builder, norm, x, lambda y: _mean(builder, y, axes), shape_of(x)[axes[0] :])
    if not _has_float_weights(norm) or (rows := _as_rows(builder, x, len(axes))) is None:
        return None
    result = _normalized(builder, norm, rows, functools.partial(_mean_of_rows, builder), shape_of(rows)[1:])
    return builder.reshape(result, shape_of(x))


def _group_norm(context: Context, builder: Builder, norm: Node) -> Node | None:
    """It works on planes, which the delegate keeps in the layout of the convolutions around them."""
    shape = shape_of(x := source_of(norm))
    batch, channels, *spatial = shape
    if not _has_float_weights(norm) or not sizes.is_static(channels):
        return None
    size = channels // arguments(norm)["group"]

    def mean(planes: Node) -> Node:
        means = _mean(builder, planes, [2, 3])
        if size > 1:
            groups = builder.reshape(means, [batch * (channels // size), size])
            spread = builder.constant(torch.ones(1, size, dtype=torch.float32))  # The delegate has no expand.
            means = builder.call(aten.mm.default, _mean_of_rows(builder, groups), spread)
        return builder.reshape(means, [batch, channels, 1, 1])

    planes = x if len(spatial) == 2 else builder.reshape(x, [batch, channels, 1, sizes.product(spatial)])
    return builder.reshape(_normalized(builder, norm, planes, mean, [1, channels, 1, 1]), shape)


def _variance(context: Context, builder: Builder, node: Node) -> Node | None:
    args, x, axes = arguments(node), source_of(node), named_axes(node)
    count, correction = sizes.product(shape_of(x)[dim] for dim in axes), args.get("correction")
    correction = 1 if correction is None else correction
    if "unbiased" in args or (correction and not (sizes.is_static(count) and count > correction)):
        return None
    centred = builder.call(aten.sub.Tensor, x, _mean(builder, x, axes))
    biased = builder.call(
        aten.mean.dim, builder.call(aten.mul.Tensor, centred, centred), axes, args["keepdim"]
    )
    return builder.call(aten.mul.Tensor, biased, count / (count - correction)) if correction else biased


def _normalized(
    builder: Builder, norm: Node, x: Node, mean: Callable[[Node], Node], weight_shape: sizes.Shape
) -> Node:
    args = arguments(norm)
    centred = builder.call(aten.sub.Tensor, x, mean(x))
    variance = mean(builder.call(aten.mul.Tensor, centred, centred))
    padded = builder.call(aten.add.Tensor, variance, builder.scalar(args["eps"], like=x))
    y = builder.call(aten.mul.Tensor, centred, builder.call(aten.rsqrt.default, padded))
    for operator, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        if args[name] is not None:
            y = builder.call(operator, y, builder.reshape(args[name], weight_shape))
    return y


def _has_float_weights(norm: Node) -> bool:
    return all(dtype_of(x) == torch.float32 for x in map(arguments(norm).get, ("weight", "bias")) if x)


def _by_channel(x: Node) -> sizes.Shape:
    return [shape_of(x)[1], *[1] * (rank_of(x) - 2)]


# ---- means and sums


def _mean(builder: Builder, x: Node, axes: list[int]) -> Node:
    return builder.call(aten.mean.dim, x, axes, True)


def _reduction(context: Context, builder: Builder, node: Node) -> Node | None:
    x, axes, is_mean = source_of(node), sorted(named_axes(node)), name_of(node) == "mean"
    if is_mean and axes == [2, 3] and rank_of(x) == 4:
        is_taken = arguments(node)["keepdim"]
        return None if is_taken else builder.reshape(_mean(builder, x, axes), shape_of(node))
    if axes != list(range(axes[0], rank_of(x))) or (rows := _as_rows(builder, x, len(axes))) is None:
        return None
    factor = 1 / shape_of(rows)[1] if is_mean else 1
    if is_statistic_of_a_norm(node):
        return builder.reshape(_sum_of_rows(builder, rows, factor), shape_of(node))
    # With SME, a NaN makes both halves minus infinity, whose difference is NaN again.
    halves = [_sum_of_rows(builder, rows, half) for half in (factor / 2, -factor / 2)]
    return builder.reshape(builder.call(aten.sub.Tensor, *halves), shape_of(node))


def _as_rows(builder: Builder, x: Node, axes: int) -> Node | None:
    """Return a matrix with the last ``axes`` axes along each row, if a product may sum those."""
    shape = shape_of(x)
    length = sizes.product(shape[-axes:])
    return builder.reshape(x, [sizes.product(shape[:-axes]), length]) if is_short_sum(length) else None


def _sum_of_rows(builder: Builder, rows: Node, factor: float) -> Node:
    column = torch.full((shape_of(rows)[1], 1), factor, dtype=torch.float32)
    return builder.call(aten.mm.default, rows, builder.constant(column))


def _mean_of_rows(builder: Builder, rows: Node) -> Node:
    return _sum_of_rows(builder, rows, 1 / shape_of(rows)[1])
