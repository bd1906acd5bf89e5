"""Forms for the calls that ExecuTorch's partitioner takes and then gets wrong.

    addmm(b, x, w, beta=2, alpha=3)    ->    b * 2 + x @ w * 3         it ignores both factors
    hardtanh(relu(x), -1, 6)           ->    hardtanh(x, 0, 6)         it keeps only the second clamp
    half.softmax(-1)                   ->    half.float().softmax(-1).half()   it is far off on Arm
    pad(x, amounts, value=-0.0)        ->    pad(x * -1, amounts) * -1   it pads with 0.0

Other passes make weights constant and remove copies, so they could bring these faults to a program that did
not have them.
"""

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.rewrites.arithmetic import split_factors
from exportslim.backends.xnnpack.rewrites.precision import widen
from exportslim.driver.context import Context
from exportslim.graph.nodes import arguments, dtype_of, name_of, source_of
from exportslim.ops.elementwise import CLAMPS, bounds_of
from exportslim.ops.identities import is_negative_zero

aten = torch.ops.aten


def avoid_stock_faults(context: Context) -> None:
    earlier = len(context.journal.changes)
    split_factors(context)
    widen(context, _fails_in_half_on_arm)
    for node in context.candidates(_is_static_clamp):
        if _is_static_clamp(first := source_of(node)) and len(first.users) == 1 and context.is_free(first):
            low, high = bounds_of(node)
            bounds = [min(max(bound, low), high) for bound in bounds_of(first)]
            composed = context.builder(node).call(aten.hardtanh.default, source_of(first), *bounds)
            context.replace(node, composed, "composed two clamps")
    for node in context.candidates(_pads_with_negative_zero):
        builder = context.builder(node)
        negated = builder.call(aten.mul.Tensor, source_of(node), -1)
        padded = builder.call(aten.constant_pad_nd.default, negated, arguments(node)["pad"], 0.0)
        context.replace(node, builder.call(aten.mul.Tensor, padded, -1), "padded the negated tensor")
    context.is_required |= len(context.journal.changes) > earlier  # These stay, whatever they cost.


def _fails_in_half_on_arm(node: Node) -> bool:
    if name_of(node) in ("pad", "constant_pad_nd"):
        return bool(arguments(node)["value"])
    return name_of(node) in ("softmax", "_softmax", "sin", "cos", "exp") and not arguments(node).get("dtype")


def _pads_with_negative_zero(node: Node) -> bool:
    is_padding = name_of(node) in ("pad", "constant_pad_nd")
    return is_padding and dtype_of(node).is_floating_point and is_negative_zero(arguments(node)["value"])


def _is_static_clamp(node: Node) -> bool:
    if name_of(node) not in CLAMPS or not dtype_of(source_of(node)).is_floating_point:
        return False
    low, high = bounds_of(node)
    return isinstance(low, int | float) and isinstance(high, int | float) and low < high
