"""Deciding which QDQ patterns become integer kernels.

The backend drops the conversions around every call that a quantizer of Arm's has marked, whether or not it
has a kernel for the call. A mark may come from the quantizer for Ethos-U, or a pass may have moved the call
out of its pattern. The call would then compute on bare codes, so each mark is checked again here.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from exportslim.backends.cortex_m.tools import backend_module
from exportslim.errors import LoweringError
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import arguments, dtype_of, is_getitem, is_tensor, name_of, source_of
from exportslim.ops.families import JOINS, PERMUTES, REPEATS, RESHAPES, SLICES, SPLITS
from exportslim.ops.qdq import is_dequantize, is_quantize, parameters_of
from exportslim.report.lowering_facts import describe_call

_MARK, _HIDDEN_MARK = "_arm_annotation_info", "exportslim.hidden_mark"

LAYERS = frozenset({"convolution", "linear"})
POOLS = frozenset({"avg_pool2d", "max_pool2d_with_indices"})
# Each with the backend's own check of its operands, if it has one.
_KERNELS: dict[str, str | None] = {
    **dict.fromkeys(("add", "sub", "mul", "hardswish"), "CortexMAddMulCheck"),
    **dict.fromkeys(("sigmoid", "tanh", "silu", "gelu", "sqrt", "rsqrt", "log", "log2", "log10", "log1p")),
    **dict.fromkeys(LAYERS),
    "div": "CortexMDivCheck",
    "bmm": "CortexMBmmCheck",
    "_softmax": "CortexMSoftmaxCheck",
}
_CLAMPS = frozenset({"relu", "hardtanh", "clamp"})
_TAKE_A_CLAMP = LAYERS | {"add", "sub", "max_pool2d_with_indices"}
# These are right on codes only if their operands and results all have one scale.
_KEEP_THE_SCALE = (
    (RESHAPES | PERMUTES | SLICES | SPLITS | JOINS | REPEATS | POOLS | _CLAMPS)
    | {"clone", "flip", "index", "index_select", "gather", "constant_pad_nd", "minimum", "maximum"}
    | {"amin", "amax"}
)


def check_marks(graph: Graph) -> None:
    """Take the mark off each call that must not lose its conversions."""
    found = [_pattern_from(node) for node in graph.nodes]
    integer = {member for members in found for member in members}
    for members in found:
        if members and members[-1] is not members[0] and name_of(members[-1]) in _CLAMPS | {"hardsigmoid"}:
            _narrow_to(members[-1])
    for node in graph.nodes:
        if is_marked(node) and node not in integer:
            _rename(node, _MARK, None)


def _narrow_to(clamp: Node) -> None:
    """Put the bounds of a clamp into the range of its quantize, which changes no code.

    Upstream fault: a clamp is fused only if the two agree, and the call before it otherwise gets no kernel.
    They differ where a result shares its scale, as in ``cat([relu(conv(x)), y])``.
    """
    utils = backend_module("utils")
    for quantize in list(clamp.users):
        scale, zero_point, *limits, _ = parameters_of(quantize)
        for at, (bound, limit) in enumerate(zip(utils.get_activation_bounds(clamp), limits, strict=True)):
            code = limit if bound is None else utils.quantize_val(bound, scale, zero_point, *limits)
            quantize.update_arg(3 + at, int(code))


def check_all_got_kernels(graph: Graph, processor: str) -> None:
    for node in graph.nodes:
        if name_of(node) in _KERNELS and node.meta.get("input_qparams"):
            call = describe_call(label_of(node), module_of(node), source_line_of(node))
            raise LoweringError(f"The backend for {processor} found no integer kernel for {call}.")


def hide_all_marks_but(graph: Graph, names: Collection[str]) -> bool:
    """Hide the marks outside the patterns of these operators, if there is such a pattern. Return if so."""
    shown = {member for node in graph.nodes if name_of(node) in names for member in _pattern_from(node)}
    for node in graph.nodes if shown else ():
        if node not in shown:
            _rename(node, _MARK, _HIDDEN_MARK)
    return bool(shown)


def restore_marks(graph: Graph) -> None:
    """Bring back the hidden marks, and forget those that the backend has seen."""
    for node in graph.nodes:
        _rename(node, _MARK, None)
        _rename(node, _HIDDEN_MARK, _MARK)
        for scales in ("input_qparams", "output_qparams"):
            node.meta.pop(scales, None)


def _rename(node: Node, old: str, new: str | None) -> None:
    """Rename or drop an entry of a node's custom metadata, which other nodes may share."""
    if old in (custom := node.meta.get("custom", {})):
        node.meta["custom"] = {
            new if key == old else key: x for key, x in custom.items() if new or key != old
        }


def is_marked(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_MARK, {}).get("quantized"))


def has_integer_kernel(node: Node) -> bool:
    return bool(_pattern_from(node))


def _pattern_from(call: Node) -> list[Node]:
    """Return the calls from this one up to its results' quantizes, or none if no kernel stands for them."""
    name = name_of(call)
    if not is_marked(call) or not (name in _KERNELS or name in _KEEP_THE_SCALE):
        return []
    operands = [x for x in call.all_input_nodes if is_tensor(x) and dtype_of(x).is_floating_point]
    results = list(call.users) if all(map(is_getitem, call.users)) else [call]
    members = [call, *results]
    if len(results) == 1 and (clamp := _clamp_after(results[0], name)):
        members, results = [*members, clamp], [clamp]
    quantizes = [user for result in results for user in result.users]
    if not (
        operands and quantizes and all(map(is_dequantize, operands)) and all(map(is_quantize, quantizes))
    ):
        return []
    activations = [operands[0]] if name in LAYERS else operands
    if not all(map(_is_int8_by_tensor, (*activations, *quantizes))):
        return []
    if len({repr(parameters_of(x)[:2]) for x in (*quantizes, *(() if name in _KERNELS else operands))}) > 1:
        return []
    return members if _takes_its_operands(call) else []


def _clamp_after(result: Node, name: str) -> Node | None:
    fused = _CLAMPS | {"hardsigmoid"} if name in LAYERS else _CLAMPS if name in _TAKE_A_CLAMP else ()
    clamp = next(iter(result.users)) if len(result.users) == 1 else None
    is_fixed = clamp and len(clamp.all_input_nodes) == 1
    return clamp if clamp and is_fixed and name_of(clamp) in fused and is_marked(clamp) else None


def _is_int8_by_tensor(conversion: Node) -> bool:
    """Only division has a kernel for int16 too, which no quantizer here asks for."""
    scale, *_, dtype = parameters_of(conversion)
    return isinstance(scale, float) and dtype == torch.int8


def _takes_its_operands(call: Node) -> bool:
    args: dict[str, Any] = arguments(call)
    if name_of(call) in LAYERS:
        weight, bias = args["weight"], args["bias"]
        is_stored = source_of(weight).op == "placeholder" and dtype_of(source_of(weight)) == torch.int8
        has_scales = name_of(call) == "convolution" or _is_int8_by_tensor(weight)
        return is_stored and has_scales and (bias is None or dtype_of(source_of(bias)) == torch.int32)
    if name_of(call) == "hardswish":  # Its pieces count on the quantizer having clamped the operand at -3.
        scale, zero_point, lowest, *_ = parameters_of(source_of(call))
        return (lowest - zero_point + 1) * scale >= -3
    if args.get("divisor_override") or args.get("rounding_mode"):
        return False
    check = _KERNELS.get(name_of(call))
    return not check or getattr(backend_module("quantizer.pattern_checkers"), check).check_pattern([call])
