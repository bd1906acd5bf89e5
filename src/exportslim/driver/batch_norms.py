"""Folding a batch norm, or any other scale and shift by channel, into the layer before it.

    batch_norm(conv(x, w, b))        ->    conv(x, w * scale, (b - mean) * scale + shift)
    conv(x, w, b) * scale + shift    ->    conv(x, w * scale, b * scale + shift)

Detectors write their frozen batch norms in the second way.
"""

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, results_of, shape_of, source_of
from exportslim.ops.families import CONVOLUTIONS

BATCH_NORMS = frozenset({"batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"})
AFFINE_MAPS = frozenset({"add", "sub", "mul", "div"})


def layer_before(node: Node) -> Node | None:
    """Return the layer that a batch norm or an arithmetic call could be folded into."""
    if name_of(node) in BATCH_NORMS:
        layers, kinds = [source_of(node)], {*CONVOLUTIONS, "linear"}
    else:
        layers, kinds = node.all_input_nodes, set(CONVOLUTIONS)
    return next((x for x in layers if name_of(x) in kinds and len(x.users) == 1), None)


def folded_layer(builder: Builder, node: Node) -> Node | None:
    """Return one call in place of the node and its layer, or None, with nothing built, if there is none."""
    editor = builder.editor
    if (layer := layer_before(node)) is None:
        return None
    args = arguments(layer)
    has_channels_second = rank_of(layer) == rank_of(args["weight"])
    if not has_channels_second or (stored := _constants(editor, layer, weight=1.0, bias=0.0)) is None:
        return None
    weight, bias = stored
    found = (
        _of_norm(editor, node, bias) if name_of(node) in BATCH_NORMS else _of_map(editor, node, layer, bias)
    )
    if found is None:
        return None
    scale, shift = found
    folded = {} if shift is None else {"bias": shift}
    if scale is not None:
        if args.get("transposed"):  # Its weight is [groups * inputs, outputs / groups, ...].
            scale = scale.reshape(args["groups"], -1).repeat_interleave(len(weight) // args["groups"], 0)
        folded["weight"] = weight * scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))
    folded = {name: tensor.to(dtype_of(layer)) for name, tensor in folded.items()}
    if not all(tensor.isfinite().all() for tensor in folded.values()):
        return None
    return builder.rebuild(layer, {name: builder.constant(x, args["weight"]) for name, x in folded.items()})


def _constants(editor: Editor, node: Node, **defaults: float) -> list[Tensor] | None:
    """Return the named arguments in float32 or wider, or None if one of them is not a constant."""
    found = [
        torch.tensor(default) if (x := arguments(node)[name]) is None else editor.constant(x)
        for name, default in defaults.items()
    ]
    known = [x.detach().to(torch.promote_types(x.dtype, torch.float32)) for x in found if x is not None]
    return known if len(known) == len(found) else None


def _of_norm(editor: Editor, norm: Node, bias: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the factor of each filter, and the new bias."""
    statistics = _constants(editor, norm, weight=1.0, bias=0.0, running_mean=0.0, running_var=1.0)
    if statistics is None or arguments(norm).get("training") or set(results_of(norm)) != {0}:
        return None
    gain, shift, mean, variance = statistics
    scale = gain / (variance + arguments(norm)["eps"]).sqrt()
    return scale, (bias - mean) * scale + shift


def _of_map(
    editor: Editor, node: Node, layer: Node, bias: Tensor
) -> tuple[Tensor | None, Tensor | None] | None:
    """Return the same for arithmetic with a constant, with None for what stays.

    Weights in 16 bits stay, since a small factor would round them to zero.
    """
    args, name = arguments(node), name_of(node)
    if name in ("add", "mul") and args["other"] is layer:
        args |= {"self": layer, "other": args["self"]}
    is_plain = args["self"] is layer and args.get("alpha", 1) == 1 and args.get("rounding_mode") is None
    if not is_plain or not dtype_of(node) == dtype_of(layer) == torch.float32:
        return None
    if (operand := _by_channel(editor, args["other"], layer)) is None:
        return None
    if name in ("add", "sub"):
        return None, bias + operand if name == "add" else bias - operand
    if len(arguments(layer)["weight"].users) > 1:  # Each reader would get a copy of its own.
        return None
    scale = operand if name == "mul" else 1 / operand
    return scale, None if arguments(layer)["bias"] is None else bias * scale


def _by_channel(editor: Editor, operand: object, layer: Node) -> Tensor | None:
    """Return a number for each channel, if the operand is a constant that varies along no other axis."""
    tensor = torch.tensor(float(operand)) if isinstance(operand, int | float) else editor.constant(operand)
    if tensor is None or tensor.dim() > rank_of(layer):
        return None
    channels = shape_of(layer)[1]
    shape = [1] * (rank_of(layer) - tensor.dim()) + list(tensor.shape)
    is_by_channel = tensor.numel() == shape[1] and shape[1] in (1, channels)
    return tensor.detach().float().flatten().expand(channels) if is_by_channel else None
