"""Folding a batch norm into the layer before it.

batch_norm(conv(x, w, b))    ->    conv(x, w * scale, (b - mean) * scale + shift)
"""

import torch
from torch.fx import Node

from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, results_of, source_of
from exportslim.ops.families import CONVOLUTIONS

BATCH_NORMS = frozenset({"batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"})


def folded_layer(builder: Builder, norm: Node) -> Node | None:
    """Return one call in place of the norm and its layer, or None, with nothing built, if there is none."""
    layer, of_norm, editor = source_of(norm), arguments(norm), builder.editor
    if name_of(layer) not in (*CONVOLUTIONS, "linear") or len(layer.users) > 1:
        return None
    args = arguments(layer)
    has_channels_second = rank_of(layer) == rank_of(args["weight"])
    if not has_channels_second or of_norm.get("training") or set(results_of(norm)) != {0}:
        return None
    statistics = (of_norm[name] for name in ("weight", "bias", "running_mean", "running_var"))
    operands = [args["weight"], args["bias"], *statistics]
    if any(x is not None and editor.constant(x) is None for x in operands):
        return None
    wide = torch.promote_types(dtype_of(layer), torch.float32)
    weight, bias, gain, shift, mean, variance = (
        torch.tensor(default) if (tensor := editor.constant(x)) is None else tensor.detach().to(wide)
        for x, default in zip(operands, (1.0, 0.0, 1.0, 0.0, 0.0, 1.0), strict=True)
    )
    scale = by_filter = gain / (variance + of_norm["eps"]).sqrt()
    if args.get("transposed"):  # Its weight is [groups * inputs, outputs / groups, ...].
        by_filter = scale.reshape(args["groups"], -1).repeat_interleave(len(weight) // args["groups"], 0)
    weight = weight * by_filter.reshape(*by_filter.shape, *[1] * (weight.dim() - by_filter.dim()))
    folded = {
        "weight": weight.to(dtype_of(layer)),
        "bias": ((bias - mean) * scale + shift).to(dtype_of(layer)),
    }
    if not all(tensor.isfinite().all() for tensor in folded.values()):
        return None
    return builder.rebuild(layer, {name: builder.constant(x, args["weight"]) for name, x in folded.items()})
