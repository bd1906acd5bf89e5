"""What ExecuTorch's own lowering to XNNPACK needs around it."""

from typing import Any

from torch.export import ExportedProgram

from exportslim.backends.xnnpack.cost import cost_of, is_declared
from exportslim.backends.xnnpack.emitter import DECLARATIONS
from exportslim.backends.xnnpack.processors import ANY
from exportslim.backends.xnnpack.rewrites.arithmetic import has_factors
from exportslim.backends.xnnpack.rewrites.softmax import exposed_softmaxes, on_three_axes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, name_of, source_of
from exportslim.ops.qdq import is_dequantize, is_quantize
from exportslim.ops.windows import per_axis
from exportslim.ops.work import Kind, Work

_TAG = "delegation_tag"

# What ExecuTorch's partitioner takes, whole or once decomposed, beside reshapes and permutes.
_TAKEN = frozenset(
    {"abs", "ceil", "floor", "neg", "square", "exp", "log", "sin", "cos", "sqrt", "rsqrt", "sigmoid", "tanh"}
    | {"relu", "relu6", "hardtanh", "clamp", "elu", "gelu", "hardswish", "hardsigmoid", "leaky_relu", "prelu"}
    | {"silu", "add", "sub", "mul", "div", "maximum", "minimum", "mean", "softmax", "_softmax"}
    | {"linear", "addmm", "mm", "bmm", "matmul", "scaled_dot_product_attention"}
    | {"conv1d", "conv2d", "conv_transpose2d", "convolution"}
    | {"batch_norm", "_native_batch_norm_legit_no_training"}
    | {"max_pool2d", "max_pool2d_with_indices", "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d"}
    | {"cat", "slice", "narrow", "pad", "constant_pad_nd", "clone", "contiguous"}
    | {"quantized_decomposed::quantize_per_tensor", "quantized_decomposed::dequantize_per_tensor"}
)


def stock_cost(work: Work) -> float:
    """Return the cost of a call when ExecuTorch's partitioner has the choice."""
    return cost_of(ANY.rates, work, is_taken_by_stock(work))


def is_taken_by_stock(work: Work) -> bool:
    if work.kind is Kind.STRIDED_SLICE or not (work.kind is Kind.PERMUTE or work.operator in _TAKEN):
        return False
    if work.operator == "mean":
        return len(work.shape) == 4 and work.dims == (-2, -1)
    if work.operator in ("softmax", "_softmax"):
        return work.dims == (-1,)
    if work.operator == "adaptive_avg_pool2d":
        return work.shape[-2:] == (1, 1)
    if work.node is None:
        return True
    if has_factors(work.node) or (work.operator == "pad" and arguments(work.node)["mode"] != "constant"):
        return False
    if work.operator in ("max_pool2d", "max_pool2d_with_indices", "avg_pool2d"):
        args = arguments(work.node)
        kernel, stride = per_axis(args["kernel_size"], 2), per_axis(args["stride"] or args["kernel_size"], 2)
        if args.get("count_include_pad") and any(per_axis(args["padding"], 2)):
            return False
        return kernel != [1, 1] and all(step <= size for step, size in zip(stride, kernel, strict=True))
    return work.operator not in DECLARATIONS or is_declared(work.node)


def partitioners(program: ExportedProgram) -> list[Any]:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner()]


def with_softmaxes_shielded(program: ExportedProgram) -> ExportedProgram:
    """The pass ``softmax`` once more, since the target or ``disable`` may have left it out."""
    if not exposed_softmaxes(program.graph):
        return program
    editor = Editor(program)
    for softmax in exposed_softmaxes(editor.module.graph):
        editor.replace(softmax, on_three_axes(editor, softmax))
        editor.erase(softmax)
    return editor.finish_program()


def leave_out_boundary_views(result: Any) -> None:
    """XNNPACK copies a partition's input or result to reshape it, which the runtime does for free."""
    nodes = result.tagged_exported_program.graph.nodes
    for view in [node for node in nodes if name_of(node) == "view" and _TAG in node.meta]:
        source, tag = source_of(view), view.meta[_TAG]
        if is_dequantize(source) or any(user.op == "output" or is_quantize(user) for user in view.users):
            continue
        if source.meta.get(_TAG) != tag or all(user.meta.get(_TAG) != tag for user in view.users):
            del view.meta[_TAG]
