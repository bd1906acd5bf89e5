"""Quantize and dequantize operators that the runtime has no kernel for, as plain arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, name_of, results_of
from exportslim.graph.sizes import Shape
from exportslim.graph.tracing import Tracer
from exportslim.ops.scaling import Blocks


def with_conversions_decomposed(program: ExportedProgram) -> ExportedProgram:
    """Return the program without such operators. Run it once the delegates have taken theirs."""
    if not any(name_of(node) in _DECOMPOSITIONS for node in nodes_at_any_depth(program.graph_module)):
        return program
    editor, tracer = Editor(program), Tracer()
    for node in [node for node in editor.nodes() if name_of(node) in _DECOMPOSITIONS]:
        results = tracer.inline(
            Builder(editor, node), _DECOMPOSITIONS[name_of(node)], *arguments(node).values()
        )
        if results is None:  # it stays, and lowering names it as an operator without a kernel
            continue
        for index, old in results_of(node).items():
            editor.replace(old, results if old is node else results[index])
            if old is not node:
                editor.erase(old)
        editor.erase(node)
    return editor.finish_program()


def _limits(dtype: torch.dtype, low: int | None, high: int | None) -> tuple[int, int]:
    return torch.iinfo(dtype).min if low is None else low, torch.iinfo(dtype).max if high is None else high


def _dequantize_affine(
    codes: Tensor, block: Shape, scale: Tensor, zero_point: Tensor | None, *rest: Any
) -> Tensor:
    # The schema gives its default, float32, as a number.
    blocks, dtype = Blocks(codes, block), rest[-1] if isinstance(rest[-1], torch.dtype) else torch.float32
    values = blocks.values.to(dtype)
    if zero_point is not None:
        values = values - blocks.spread(zero_point).to(dtype)
    return (values * blocks.spread(scale)).reshape(codes.shape).to(dtype)


def _quantize_affine(
    values: Tensor, block: Shape, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype, *limits: Any
) -> Tensor:
    blocks = Blocks(values, block)
    codes = (blocks.values * blocks.spread(scale).reciprocal()).round()
    if zero_point is not None:
        codes = codes + blocks.spread(zero_point).to(codes.dtype)
    return codes.clamp(*_limits(dtype, *limits)).reshape(values.shape).to(dtype)


def _choose_qparams_affine(
    values: Tensor,
    mapping: str,
    block: Shape,
    dtype: torch.dtype,
    low: int | None,
    high: int | None,
    eps: float | None,
    scale_dtype: torch.dtype | None,
    zero_point_dtype: torch.dtype | None,
    keepdim: bool = False,
) -> Sequence[Tensor]:
    blocks, (low, high) = Blocks(values, block), _limits(dtype, low, high)
    least = blocks.values.amin(blocks.inner_axes).clamp(max=0)
    most = blocks.values.amax(blocks.inner_axes).clamp(min=0)
    eps = torch.finfo(values.dtype).smallest_normal if eps is None else eps
    if mapping == "ASYMMETRIC":
        scale = ((most - least) / (high - low)).clamp(min=eps)
        zero_point = (low - (least / scale).round()).clamp(low, high).to(zero_point_dtype or torch.int32)
    else:
        below, above = ((low - high) / 2, (high - low) / 2) if mapping == "SYMMETRIC" else (low, high)
        scale = torch.maximum(least / below, most / above).clamp(min=eps)
        zero_point = torch.full_like(scale, int((low + high + 1) / 2), dtype=zero_point_dtype)
    shape = (
        [size // extent for size, extent in zip(values.shape, block, strict=True)] if keepdim else scale.shape
    )
    return scale.to(scale_dtype or values.dtype).reshape(shape), zero_point.reshape(shape)


def _dequantize_groups(codes: Tensor, scales: Tensor, zero_points: Tensor | None, *rest: Any) -> Tensor:
    *_, group_size, dtype = rest
    return _dequantize_affine(codes, [1, min(group_size, codes.shape[1])], scales, zero_points, dtype)


def _quantize_groups(
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    low: int,
    high: int,
    dtype: torch.dtype,
    group_size: int,
) -> Tensor:
    """It adds the zero point before it rounds, which matters for ties."""
    blocks = Blocks(values, [1, min(group_size, values.shape[1])])
    codes = blocks.values * blocks.spread(scales).reciprocal() + blocks.spread(zero_points)
    return codes.round().clamp(low, high).reshape(values.shape).to(dtype)


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "torchao::choose_qparams_affine": _choose_qparams_affine,
    "torchao::quantize_affine": _quantize_affine,
    "torchao::dequantize_affine": _dequantize_affine,
    "quantized_decomposed::quantize_per_channel_group": _quantize_groups,
    "quantized_decomposed::dequantize_per_channel_group": _dequantize_groups,
}
