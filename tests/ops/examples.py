"""Calls on which the built-in rules are checked: at least one for each, and one for each of its branches."""

import operator

import torch

EXAMPLES = []
_GENERATOR = torch.Generator().manual_seed(0)


def r(*shape):
    return torch.randn(shape, generator=_GENERATOR)


def ints(below, *shape, dtype=torch.int64):
    return torch.randint(below, shape, generator=_GENERATOR, dtype=dtype)


def each(names, *args, namespace="aten", **kwargs):
    for name in names.split():
        overload = operator.attrgetter(f"{namespace}.{name}" + ("" if "." in name else ".default"))
        EXAMPLES.append((overload(torch.ops), args, kwargs))


X, ROWS, IMAGE = r(2, 3, 4), r(3, 4), r(2, 4, 5, 6)
SPATIAL = {1: r(2, 4, 7), 2: r(2, 4, 6, 5), 3: r(2, 4, 3, 4, 3)}

# ---- elementwise

each("contiguous clone hardswish hardsigmoid hardtanh relu6 gelu silu mish elu selu celu leaky_relu", ROWS)
each("softplus log_sigmoid hardshrink softshrink square negative absolute isnan isinf isfinite", ROWS)
each("zeros_like ones_like exp frexp.Tensor", ROWS)
each("_to_copy to.dtype", ROWS, dtype=torch.float64)
each("to.other type_as", X, r(5).double())
each(
    "copy floor_divide rsub.Tensor multiply.Tensor divide.Tensor subtract.Tensor true_divide.Tensor",
    X,
    r(3, 1),
)
each("add.Tensor max.other", r(2, 1, 4), r(3, 1))
each("mul.Tensor fill.Tensor", X, r())
each("_prelu_kernel", X, r(1, 3, 1))
each("fill.Scalar full_like clip", ROWS, 0.5)
each("threshold", ROWS, 0.1, 2.0)
each("masked_fill.Scalar", X, ROWS > 0, 2.0)
each("where.self", r(3, 1) > 0, X, r(4))
each("__and__.Tensor __or__.Tensor __xor__.Tensor", ints(9, 3, 4), ints(9, 4))
each("fake_quantize_per_tensor_affine", ROWS, 0.1, 0, -128, 127)
each("prelu", IMAGE, r(4))
each("tril triu", r(2, 3, 4, 4), 1)

# ---- along axes

each("sum.dim_IntList mean.dim amax amin logsumexp nansum var.correction std.correction", X, [1])
each("var_mean.correction std_mean.correction count_nonzero.dim_IntList", X, [0])
each("sum.dim_IntList mean.dim amax", IMAGE, [-1, 1], True)
each("sum mean max", X)
each("prod.dim_int max.dim min.dim argmax argmin", X, 1)
each("max.dim argmax", X, -1, True)
each("any.dim all.dim", X > 0, 1)
each("any.dims all.dims", X > 0, [0, 2], True)
each("linalg_vector_norm norm.ScalarOpt_dim", X, 2, [1])
each("aminmax", X, dim=1)
each("softmax.int log_softmax.int _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort argsort", X, 1)
each("_softmax _log_softmax", X, -2, False)
each("glu", X)
each("topk", X, 2)

# ---- norms

each("layer_norm rms_norm", X, [4], r(4))
each("native_layer_norm", IMAGE, [5, 6], r(5, 6), r(5, 6), 1e-5)
STATISTICS = (r(4), r(4), r(4), r(4).abs())
each("batch_norm", IMAGE, *STATISTICS, False, 0.1, 1e-5, False)
each("native_batch_norm", IMAGE, None, None, *STATISTICS[2:], False, 0.1, 1e-5)
each("_native_batch_norm_legit_no_training", IMAGE, *STATISTICS, 0.1, 1e-5)
each("_native_batch_norm_legit.no_stats", IMAGE, r(4), r(4), True, 0.1, 1e-5)
each("group_norm", IMAGE, 2, r(4), r(4))
each("native_group_norm", IMAGE, r(4), r(4), 2, 4, 30, 2, 1e-5)
each("instance_norm", IMAGE, r(4), r(4), None, None, True, 0.1, 1e-5, False)

# ---- movement

each("view reshape _unsafe_view view_copy", r(2, 3, 8), [6, 2, 4])
each("view", r(4, 6, 2), [6, 4, 1, 2])
each("view_as reshape_as", X, r(6, 4))
each("flatten.using_ints unsqueeze", X, 1)
each("unflatten.int", X, 2, [2, 2])
each("squeeze alias detach ravel", r(3, 1, 4))
each("permute permute_copy", X, [2, 0, -2])
each("transpose.int swapaxes swapdims movedim.int moveaxis.int", X, 0, -1)
each("movedim.intlist", IMAGE, [0, 1], [3, 0])
each("t numpy_T mT", ROWS)
each("expand broadcast_to", r(3, 1), [2, 3, 4])
each("expand", r(3, 1), [-1, 4])
each("full", [3, 4], 2.0)
each("zeros ones", [3, 4])
each("new_full", X, [3, 5], 2.0)
each("new_zeros new_ones", X, [3, 5])
each("repeat", ROWS, [2, 1, 2])
each("repeat_interleave.self_int", X, 2, 1)
each("slice.Tensor", X, -1, 1, 4, 2)
each("narrow", X, 1, 1, 2)
each("split.Tensor chunk tensor_split.sections", X, 2, 2)
each("split_with_sizes", X, [1, 2], 1)
each("select.int", X, 1, -1)
each("unbind.int", X, 1)
each("flip", X, [0, -1])
each("roll", X, [1], [1])
each("cat", [X, r(2, 1, 4), r(2, 2, 4)], -2)
each("concat concatenate stack", [ROWS, r(3, 4)], 1)
each("constant_pad_nd", X, [2, 1, 0, 1], 0.5)
each("constant_pad_nd pad", ROWS, [-1, 2])
each("pad", X, [1, 2], "reflect")
each("embedding", r(5, 4), ints(5, 2, 3))
each("index_select", X, 1, ints(3, 5))
each("gather", X, 1, ints(3, 2, 5, 4))
each("scatter.src scatter_add", X, 1, ints(3, 2, 1, 4), r(2, 1, 4))
each("scatter.value", X, 1, ints(3, 2, 2, 4), 7.0)
each("scatter_reduce.two", X, 1, ints(3, 2, 2, 4), r(2, 2, 4), "amax")
each("slice_scatter", X, r(2, 2, 4), 1, 1)
each("select_scatter", X, r(2, 4), 1, 1)
each("index_copy index_add", X, 1, torch.tensor([2, 0]), r(2, 2, 4))
each("index.Tensor", X, [None, ints(3, 2, 5)])
each("index_put", X, [None, torch.tensor([2, 0])], r(2, 2, 4))
each("index_put", X, [None, torch.tensor([2, 0])], r(4), True)
each("diagonal", IMAGE, 1, 3, 1)
each("unfold", X, 1, 2, 1)
each("pixel_shuffle pixel_unshuffle", r(2, 3, 4, 2, 2), 2)

# ---- products

each("linear", X, r(5, 4), r(5))
each("mm", ROWS, r(4, 5))
each("bmm", X, r(2, 4, 5))
each("matmul", r(2, 1, 3, 4), r(3, 4, 2))
each("matmul", r(3, 2, 3, 4), r(4, 2))
each("matmul", ROWS, r(3, 2, 4, 2))
each("addmm", r(5), ROWS, r(4, 5))
each("baddbmm", r(3, 1), X, r(2, 4, 5))
each("einsum", "bij,bkj->kbi", [X, r(2, 5, 4)])
each("einsum", "...ij,...kj->...ki", [r(3, 2, 3, 4), r(1, 5, 4)])
each("einsum", "k...j,Bj", [r(3, 2, 5, 4), r(6, 4)])
each("einsum", "...j,j->j", [X, r(4)])
each("cdist _cdist_forward", X, r(2, 5, 4), 1.0, None)
QKV = (r(2, 4, 4, 3), r(2, 4, 5, 3), r(2, 4, 5, 2))
each("scaled_dot_product_attention", *QKV, r(4, 5))
each("scaled_dot_product_attention", *QKV, r(2, 1, 1, 5) > -1)
each("scaled_dot_product_attention", *QKV, is_causal=True)
each("scaled_dot_product_attention", QKV[0], r(2, 2, 4, 3), r(2, 2, 4, 3), is_causal=True, enable_gqa=True)

# ---- windows

for rank, x in SPATIAL.items():
    each(f"conv{rank}d", x, r(3, 4, *[3] * rank), r(3), [1] * rank, [1] * rank)
    each(f"conv_transpose{rank}d" + ".input" * (rank > 1), x, r(4, 3, *[2] * rank), r(3), [2] * rank)
    each(
        f"avg_pool{rank}d max_pool{rank}d max_pool{rank}d_with_indices", x, [3] * rank, [2] * rank, [1] * rank
    )
    each(f"reflection_pad{rank}d replication_pad{rank}d", x, [1, 2] * rank)
    each(f"adaptive_avg_pool{rank}d" + f" _adaptive_avg_pool{rank}d" * (rank > 1), x, [2] * rank)
    each(f"upsample_nearest{rank}d.vec _upsample_nearest_exact{rank}d", x, [4] * rank, None)
each("conv1d", r(2, 2, 13), r(3, 2, 3), None, [2], [3], [2])
each("conv1d", r(4, 7), r(4, 1, 3), r(4), [1], [1], [1], 4)
each("conv1d", SPATIAL[1], r(6, 2, 2), r(6), [3], [0], [1], 2)
each("conv1d.padding", SPATIAL[1], r(3, 4, 3), None, [1], "same")
each("convolution", SPATIAL[2], r(3, 4, 2, 3), r(3), [2, 1], [0, 2], [1, 1], False, [0, 0], 1)
each("convolution", SPATIAL[1], r(4, 1, 3), r(4), [2], [1], [1], True, [1], 4)
each("avg_pool2d", SPATIAL[2], [3, 3], [1, 1], [1, 1], False, False)
each("avg_pool2d max_pool2d", SPATIAL[2], [2])
each("max_pool2d", SPATIAL[2], [2, 2], [2, 2], ceil_mode=True)
each("upsample_linear1d", SPATIAL[1], [4], False)
each("upsample_bilinear2d upsample_bicubic2d", SPATIAL[2], [4, 7], True)
each("upsample_trilinear3d", SPATIAL[3], [4, 2, 4], False)
each("grid_sampler grid_sampler_2d", IMAGE, r(2, 3, 4, 2), 0, 0, False)
each("grid_sampler_3d", SPATIAL[3], r(2, 2, 3, 2, 3), 0, 0, False)
each("im2col", IMAGE, [2, 2], [1, 1], [0, 0], [1, 1])
each("col2im", r(2, 8, 4), [3, 3], [2, 2], [1, 1], [0, 0], [1, 1])

# ---- quantization

CODES, INT8 = ints(100, 2, 3, 4, dtype=torch.int8), (-128, 127, torch.int8)
SCALES, ZEROS = r(3).abs() / 9 + 0.01, ints(5, 3)
GROUPS = (r(3, 2).abs() / 9 + 0.01, ints(5, 3, 2, dtype=torch.int8), *INT8, 2)
for prefix, x in (("", X), ("de", CODES)):
    ours = {"namespace": "quantized_decomposed"}
    each(f"{prefix}quantize_per_tensor", x, 0.1, 3, *INT8, **ours)
    each(f"{prefix}quantize_per_tensor.tensor", x, SCALES[:1], ZEROS[:1], *INT8, **ours)
    each(f"{prefix}quantize_per_channel", x, SCALES, ZEROS, 1, *INT8, **ours)
    each(f"{prefix}quantize_per_channel_group", x[0], *GROUPS, *[torch.float32] * bool(prefix), **ours)
