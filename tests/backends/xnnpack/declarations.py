"""Calls of every declared operator, over arguments, ranks and dtypes, and how to hold them to eager."""

import copy
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from tests.kit import Model, export, randn

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor(
    [NAN, INF, -INF, 0.0, -0.0, 1e-30, -1e-30, 3.4e38, -3.4e38, 1.0, -1.0, 0.5, 88.0, -104.0, 1e5, 3.0]
)
HALF_SPECIAL = torch.tensor([NAN, INF, -INF, 0, -0.0, 1e-3, -1e-3, 6e4, -6e4, 1, -1, 0.5, 11, -17, 3e4, 3])


@dataclass
class Call:
    function: object  # of the inputs, or a module
    inputs: list
    delegated: bool = True
    dynamic: dict = field(default_factory=dict)  # by input: an axis to a Dim


def call(function, *inputs, **options):
    return Call(function, [randn(*x) if isinstance(x, tuple) else x for x in inputs], **options)


def holding(function, **parts):
    return Model(function, **{name: randn(*x) if isinstance(x, tuple) else x for name, x in parts.items()})


def lowered_together(calls, dtype=torch.float32, target="xnnpack"):
    """Lower the calls as one program. Returns its flat inputs, what eager gives for them, and the result."""
    calls = copy.deepcopy(calls)
    layers = {f"call{i}": c.function for i, c in enumerate(calls) if isinstance(c.function, nn.Module)}

    def body(m, *inputs):
        given = iter(inputs)
        return [
            getattr(m, f"call{i}", c.function)(*(next(given) for _ in c.inputs)) for i, c in enumerate(calls)
        ]

    model = Model(body, **layers).to(dtype)
    inputs = [x.to(dtype) if x.dtype == torch.float32 else x for c in calls for x in c.inputs]
    return inputs, model(*inputs), exportslim.lower(export(model, *inputs), target)


UNARY = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "neg", "ceil", "floor", "square", "exp", "log", "sin", "cos", "tanh", "sigmoid"]
    },
    **{name: getattr(torch, name) for name in ["sqrt", "rsqrt", "reciprocal", "relu"]},
    **{
        name: getattr(F, name)
        for name in [
            "hardswish",
            "hardsigmoid",
            "silu",
            "softplus",
            "mish",
            "gelu",
            "relu6",
            "hardtanh",
            "elu",
            "selu",
            "celu",
            "leaky_relu",
        ]
    },
    "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "elu_alpha": lambda x: F.elu(x, 0.3),
    "steep_relu": lambda x: F.leaky_relu(x, 2.0),
    "clamp_min": lambda x: x.clamp(min=0.25),
    "clamp_max": lambda x: x.clamp_max(-0.25),
    "two_clamps": lambda x: F.hardtanh((x * 2).relu(), -1.0, 0.5),
    "disjoint_clamps": lambda x: (x + 1).relu().clamp(-2, -1),
    "celu_alpha": lambda x: F.celu(x, 0.3),
    "scalars": lambda x: (2 - x * 0.5) / 3 + 1,
    "small_factor": lambda x: (x * 1e-6) * 1e5,
    "expand": lambda x: x[..., None].expand(*x.shape, 3) - 0.0,
    **{f"pow_{exponent}": lambda x, e=exponent: x**e for exponent in (2, 3, -1, -2, 0.5, -0.5)},
}
BINARY = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "div", "maximum", "minimum"]},
    "add_alpha": lambda a, b: torch.add(a, b, alpha=0.5),
    "sub_alpha": lambda a, b: torch.sub(a, b, alpha=-0.5),
    "rsub": lambda a, b: torch.rsub(a, b, alpha=0.5),
}


def special_values(dtype):
    """Calls on NaN, infinities and extremes. Products are left out, since some processors drop NaN there."""
    special = SPECIAL if dtype == torch.float32 else HALF_SPECIAL
    pairs = special.expand(16, -1).contiguous(), special[:, None].expand(-1, 16).contiguous()
    found = {name: call(function, special.repeat(3)) for name, function in UNARY.items()}
    # Eager overflows on the way to some of these. XNNPACK's sine and cosine are documented to stop at 1e7.
    tame = special[special.abs() != 3.4e38].repeat(3)
    found |= {name: call(UNARY[name], tame) for name in ("sin", "cos", "hardswish")}
    found["gelu"] = call(F.gelu, tame[tame != INF])
    found |= {name: call(function, *pairs) for name, function in BINARY.items()}
    found["prelu"] = call(nn.PReLU(), special.repeat(3))
    rows = torch.stack(
        [special[:4], special[1:5], special[2:6], special[8:12], torch.full([4], -INF), randn(4)]
    )
    found |= {name: call(lambda x, f=name: getattr(x, f)(-1), rows) for name in ("softmax", "mean", "sum")}
    rows = rows[[0, 1, 4, 5]]
    found["variance"] = call(lambda x: x.var(-1), rows)
    found["layer_norm"], found["rms_norm"] = call(nn.LayerNorm(4), rows), call(nn.RMSNorm(4, 1e-5), rows)
    found["centred"] = call(lambda x: x - x.mean(-1, keepdim=True), rows)
    if dtype == torch.float32:
        found["big_angle"] = call(torch.sin, torch.tensor([100.0, 1e3, 1e4, 3e4, 1e6, 1e7]))
        found["huge_sigmoid"] = call(torch.sigmoid, torch.tensor([1e27, -1e27, 1e33, -1e33]).repeat(20))
    else:
        # In float16 alone, eager's powers of minus infinity and of -0.0 differ from its roots.
        found |= {
            name: call(UNARY[name], tame[(tame != -INF) & (tame != 0)]) for name in ("pow_0.5", "pow_-0.5")
        }
        found["padding"] = call(lambda x: F.pad(x.abs(), [1, 1], value=1.5), rows)
        found["wide_padding"] = call(lambda x: F.pad(x.abs().float(), [1, 1], value=1.5), rows)
        found["vocabulary"] = call(lambda x: x.softmax(-1).sum(-1), (2, 16000))
        found["small_divisor"] = call(torch.div, torch.tensor([0, 1e-3, -1e-2]), torch.full([3], 1e-5))
        found["small_ceil"] = call(torch.ceil, torch.full([300], 1e-5))
    return found | _special_poolings()


def _special_poolings():
    image = randn(1, 2, 8, 8)
    image[0, 0, 2, 3], image[0, 1, 1, 1], image[0, 1, 6, 6] = NAN, INF, -INF
    layers = {
        "max_pool": nn.MaxPool2d(2),
        "narrow_max_pool": nn.MaxPool2d((3, 2), 1),
        "wide_max_pool": nn.MaxPool2d((9, 3), 2, (4, 1), ceil_mode=True),
        "avg_pool": nn.AvgPool2d(2),
        "narrow_avg_pool": nn.AvgPool2d((3, 2), 1, 1),
        "avg_of_the_data": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    }
    return {name: call(layer, image) for name, layer in layers.items()}


def special_products():
    rows = torch.stack([SPECIAL[:4], SPECIAL[2:6], randn(4)])
    image = torch.where(torch.eye(6) > 0, SPECIAL[:6], randn(1, 2, 6, 6))
    return {
        "linear": call(nn.Sequential(nn.Linear(4, 3), nn.ReLU()), rows),
        "conv": call(nn.Conv2d(2, 3, 2), image),
        "one_channel": call(nn.Conv2d(1, 1, 4), image[:, :1].clone()),
    }


def portable_poolings():
    image = randn(1, 2, 7, 8)
    image[0, 0, 3, 3], image[0, 1, :3] = NAN, -INF
    layers = {
        "skipping": nn.MaxPool2d(2, 3),
        "dilated": nn.MaxPool2d((2, 3), 1, 1, (2, 3), ceil_mode=True),
        "in_the_padding": nn.MaxPool2d(2, 1, 1, (8, 1)),
        "indices": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)[1],
    }
    return {name: call(layer, image) for name, layer in layers.items()}


def elementwise():
    found = {name: call(function, randn(3, 37) * 2) for name, function in UNARY.items()}
    found |= {name: call(function, (2, 1, 19), (5, 1)) for name, function in BINARY.items()}
    found["no_axes"] = call(lambda a, b: (a * b + 1).relu(), (), ())
    found["one_without_axes"] = call(lambda a, b: a - b.exp(), (4, 5), ())
    found["six_axes"] = call(torch.add, (2, 1, 2, 1, 2, 3), (2, 1, 2, 1, 1))
    found["seven_axes"] = call(torch.add, (2,) * 7, (2,), delegated=False)
    found["mask"] = call(lambda x, mask: x * mask, (4, 9), randn(9) > 0, delegated=False)
    for shape in [(5,), (2, 4), (2, 4, 6), (2, 4, 3, 3), (2, 4, 2, 2, 3)]:
        found[f"prelu_{len(shape)}"] = call(
            holding(lambda m, x: F.prelu(x, m.w), w=(4 if shape[1:] else 1,)), shape
        )
    return found


def movement():
    functions = {
        "permute": lambda x: x.permute(2, 0, 1),
        "slice": lambda x: x[1:, :, 2:-1],
        "select": lambda x: x[:, -2],
        "split": lambda x: x.split([2, 5], 2)[0] + x.split(2, 2)[1],
        "strided": lambda x: x[:, :, 1::2],
        "strided_past_the_end": lambda x: x[:, ::3, ::2],
        "cat": lambda x: torch.cat([x, x * 2, x], 1),
        "long_cat": lambda x: torch.cat([x + i for i in range(7)], -1),
        "stack": lambda x: torch.stack([x, -x], 2),
        "pad": lambda x: F.pad(x, [1, 2, 0, 3], value=1.5),
        "crop": lambda x: F.pad(x, [-1, 2, 1, -2]),
        "repeat": lambda x: x[:, :1].repeat(2, 1, 30, 3),
        "roll": lambda x: x.roll((2, -9, 3), (1, -1, 0)),
        "flat_roll": lambda x: x.roll(5),
    }
    found = {
        name: call(lambda x, f=function: f(x.abs()) * 2, (3, 4, 7)) for name, function in functions.items()
    }
    found["infinite_pad"] = call(lambda x: F.pad(x, [1, 1], value=-INF), (3, 4), delegated=False)
    return found


def reductions():
    found = {}
    for name in ("mean", "sum", "var"):
        for dims in [(0,), (-1,), (1, 2), (2, 3), (0, 2), (0, 1, 2, 3)]:
            reduce = lambda x, f=name, d=dims: getattr(x, f)(d, keepdim=len(d) == 2 and d[0] > 0) * 2
            found[f"{name}_{dims}"] = call(reduce, (3, 4, 5, 6))
    found |= {f"softmax_{dim}": call(lambda x, d=dim: x.softmax(d), (3, 4, 5, 6)) for dim in (0, 1, -1)}
    found["long_mean"] = call(lambda x: x.mean(-1), randn(2, 100_000) + 1)
    found["layer_norm"] = call(nn.LayerNorm([5, 6]), (2, 3, 5, 6))
    found["rms_norm"] = call(nn.RMSNorm(6, 1e-5), (2, 5, 6))
    found["group_norm"] = call(nn.GroupNorm(2, 6), (2, 6, 5, 4))
    found["instance_norm"] = call(nn.InstanceNorm1d(6), (2, 6, 15))
    found["batch_norm"] = call(_trained(nn.BatchNorm1d(6)), (2, 6, 5))
    return found


def products():
    found = {
        f"linear_{len(shape)}": call(nn.Linear(8, 5), (*shape, 8))
        for shape in [(), (3,), (2, 3), (2, 1, 2, 1, 3)]
    }
    found["no_bias"] = call(nn.Linear(8, 8, bias=False), (3, 8))
    found["weight_and_its_transpose"] = call(
        holding(lambda m, x: F.linear(x, m.w) + x @ m.w, w=(8, 8)), (3, 8)
    )
    found["computed_weight"] = call(F.linear, (2, 3, 8), (5, 8), (5,))
    found["computed_bias"] = call(holding(lambda m, x, b: F.linear(x, m.w, b), w=(5, 8)), (3, 8), (5,))
    found["addmm_scaled"] = call(
        holding(lambda m, x: torch.addmm(m.b, x, m.w, beta=2, alpha=0.5), w=(4, 5), b=(5,)), (3, 4)
    )
    found["addmm_matrix"] = call(holding(lambda m, x: torch.addmm(m.b, x, m.w), w=(4, 5), b=(3, 5)), (3, 4))
    found["stored_stack"] = call(holding(lambda m, x: x @ m.w, w=(2, 4, 5)), (2, 3, 4))
    found["stored_left"] = call(holding(lambda m, x: m.w @ x, w=(5, 3)), (2, 3, 4))
    found["transposed"] = call(lambda a, b: a @ b.mT, (2, 3, 4), (2, 5, 4))
    found["by_itself"] = call(lambda a: a @ a.mT, (2, 3, 4))
    shapes = [
        ((3, 4), (4, 5)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 4), (2, 4, 5)),
        ((2, 3, 4), (4, 1)),
    ]
    found |= {f"matmul_{a}_{b}": call(torch.matmul, a, b) for a, b in shapes}
    found["then_norm"] = call(nn.Sequential(nn.Linear(4, 6), _trained(nn.BatchNorm1d(6))), (3, 4))
    return found


def windows():
    convolutions = {
        "plain": nn.Conv2d(4, 6, 3),
        "strided": nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 2), bias=False),
        "dilated": nn.Conv2d(4, 6, 3, dilation=(2, 1), padding=2),
        "patches": nn.Conv2d(4, 6, (3, 5), (2, 5), (1, 0)),
        "whole_strides": nn.Conv2d(4, 6, (3, 10), (1, 5), (1, 5)),
        "same": nn.Conv2d(4, 6, (2, 4), padding="same"),
        "pointwise": nn.Conv2d(4, 6, 1),
        "padded_pointwise": nn.Conv2d(4, 6, 1, 2, 1),
        "grouped": nn.Conv2d(4, 6, 3, groups=2),
        "depthwise": nn.Conv2d(4, 4, 3, 2, 1, groups=4),
        "to_one_channel": nn.Sequential(nn.Conv2d(4, 1, 1), nn.Conv2d(1, 1, 4)),
        "multiplied": nn.Conv2d(4, 12, 3, groups=4),
        "large_depthwise": nn.Conv2d(4, 4, 7, padding=3, groups=4),
        "transposed": nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
        "transposed_dilated": nn.ConvTranspose2d(4, 6, (2, 3), (1, 3), (2, 0), dilation=2),
        "transposed_by_blocks": nn.ConvTranspose2d(4, 6, 2, 2),
        "transposed_with_gaps": nn.ConvTranspose2d(4, 6, 2, 3, output_padding=2),
        "transposed_depthwise": nn.ConvTranspose2d(4, 4, 3, 2, groups=4),
        "transposed_then_norm": nn.Sequential(
            nn.ConvTranspose2d(4, 6, 3, groups=2), _trained(nn.BatchNorm2d(6))
        ),
        "then_norm": nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), _trained(nn.BatchNorm2d(6)), nn.ReLU6()),
        "max": nn.MaxPool2d(3, 2, 1),
        "max_rounded_up": nn.MaxPool2d((3, 2), 2, ceil_mode=True),
        "max_dilated": nn.MaxPool2d(2, 1, dilation=2),
        "average": nn.AvgPool2d(3, 2, 1),
        "average_of_the_data": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        "average_rounded_up": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "wide_average": nn.AvgPool2d((7, 6), 2, 3, ceil_mode=True, count_include_pad=False),
        "adaptive": nn.AdaptiveAvgPool2d((3, 5)),
        "global": nn.AdaptiveAvgPool2d(1),
        "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
        "bilinear_down": nn.Upsample((4, 7), mode="bilinear"),
        "bilinear_aligned": nn.Upsample(scale_factor=1.3, mode="bilinear", align_corners=True),
        "nearest": nn.Upsample(scale_factor=(2, 3)),
    }
    found = {name: call(layer, (2, 4, 9, 10)) for name, layer in convolutions.items()}
    lines = [
        nn.Conv1d(4, 6, 3, 2, 1),
        nn.Conv1d(4, 4, 5, groups=4),
        nn.ConvTranspose1d(4, 2, 4, 2, 1),
        nn.MaxPool1d(2),
        nn.AvgPool1d(3),
    ]
    found |= {f"line_{index}": call(layer, (2, 4, 11)) for index, layer in enumerate(lines)}
    found["unbatched"] = call(nn.Sequential(nn.Conv2d(4, 6, 3), nn.MaxPool2d(2)), (4, 9, 10))
    found["skipping"] = call(nn.MaxPool2d(2, 3), (1, 4, 9, 9), delegated=False)
    found["dilated_and_padded"] = call(nn.MaxPool2d(3, 1, 1, 2), (1, 4, 9, 9), delegated=False)
    found["by_a_fraction"] = call(
        nn.Upsample(scale_factor=1.3, mode="bilinear"), (1, 3, 9, 9), delegated=False
    )
    return found


def _trained(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm


GROUPS = [elementwise, movement, reductions, products, windows]


# ---- quantized

QD = torch.ops.quantized_decomposed


def qdq(x, scale=0.03, zero_point=3, low=-128, high=127):
    codes = QD.quantize_per_tensor.default(x, scale, zero_point, low, high, torch.int8)
    return QD.dequantize_per_tensor.default(codes, scale, zero_point, low, high, torch.int8)


def by_token(x):
    parameters = (*QD.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8)
    return QD.dequantize_per_token(QD.quantize_per_token(x, *parameters), *parameters, x.dtype)


def by_tensor(x):
    parameters = (*QD.choose_qparams.tensor(x, -128, 127, 1e-9, torch.int8), -128, 127, torch.int8)
    return QD.dequantize_per_tensor.tensor(QD.quantize_per_tensor.tensor(x, *parameters), *parameters)


def layer(function, shape, before, after=lambda y: y, axis=0, high=127, group=None, outputs=None):
    """``function(x, weight, bias)`` with integer weights: by channel, by group, or whole with no ``axis``."""
    count = [shape[0], shape[1] // group] if group else [shape[axis or 0]]
    scales = ((torch.rand(count) + 1) / high / math.prod(shape[1:]) ** 0.5).bfloat16().float()

    def body(m, x):
        if group:
            weight = QD.dequantize_per_channel_group(
                m.codes, m.scales, m.zeros, -8, 7, torch.int8, group, x.dtype
            )
        elif axis is None:
            weight = QD.dequantize_per_tensor.default(m.codes, 0.002, 0, -high, high, torch.int8)
        else:
            weight = QD.dequantize_per_channel(m.codes, m.scales, m.zeros, axis, -high, high, torch.int8)
        return after(function(before(x), weight, m.bias))

    codes = torch.randint(-high, high + 1, shape, dtype=torch.int8)
    zeros = torch.zeros(count, dtype=torch.int64)
    return holding(body, codes=codes, scales=scales, zeros=zeros, bias=(outputs or shape[0],))


def static_int8():
    out = lambda y: qdq(y, 0.05, -7)
    relu = lambda y: out(y.relu())
    grouped = lambda function, groups: lambda x, w, b: function(x, w, b, groups=groups)
    image = (2, 4, 6, 6)
    found = {
        "linear": call(layer(F.linear, (5, 16), qdq, out), (2, 3, 16)),
        "linear_whole": call(layer(F.linear, (5, 16), qdq, relu, axis=None), (3, 16)),
        "linear_to_floats": call(layer(F.linear, (5, 16), qdq), (3, 16)),
        "conv": call(layer(F.conv2d, (6, 4, 3, 3), qdq, relu), image),
        "conv_whole": call(layer(F.conv2d, (6, 4, 3, 3), qdq, out, axis=None), image),
        "conv_to_floats": call(layer(F.conv2d, (6, 4, 1, 1), qdq), image),
        "patches": call(layer(lambda *x: F.conv2d(*x, 3), (6, 4, 3, 3), qdq, relu), image),
        "conv1d": call(layer(F.conv1d, (6, 4, 3), qdq, relu), (2, 4, 9)),
        "depthwise": call(layer(grouped(F.conv2d, 4), (8, 1, 3, 3), qdq, out), image),
        "transposed": call(layer(F.conv_transpose2d, (4, 6, 2, 2), qdq, out, axis=1, outputs=6), image),
        "add": call(lambda a, b: relu(qdq(a) + qdq(b, 0.02, 0)), image, (6,)),
        "mul": call(lambda a, b: out(qdq(a) * qdq(b, 0.02, 0)), image, image),
        "cat": call(lambda a, b: qdq(torch.cat([qdq(a), qdq(b)], 1)), image, image),
        "cat_rescaled": call(lambda a, b: out(torch.cat([qdq(a), qdq(b, 0.02)], 1)), image, image),
        "narrow_range": call(lambda x: qdq(x, 0.05, 2, -20, 30), image),
    }
    functions = {
        "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "avg_pool": lambda x: F.avg_pool2d(x, 2),
        "mean": lambda x: x.mean([2, 3]),
        "sigmoid": torch.sigmoid,
        "hardswish": F.hardswish,
        "silu": F.silu,
        "clamp": lambda x: x.clamp(-0.4, 0.7),
        "moved": lambda x: F.pad(x.transpose(1, 2)[:, 1:], [1, 1]).flatten(1),
        "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        "nearest": lambda x: F.interpolate(x, scale_factor=2),
    }
    for name, function in functions.items():
        found[name] = call(lambda x, f=function: qdq(f(qdq(x))), image)
        found[f"{name}_rescaled"] = call(lambda x, f=function: out(f(qdq(x))), image)
    return found


def dynamic_int8():
    return {
        "by_token": call(layer(F.linear, (5, 64), by_token, F.relu), (2, 3, 64)),
        "by_tensor": call(layer(F.linear, (5, 64), by_tensor, axis=None), (3, 64)),
        "four_bits": call(layer(F.linear, (5, 64), by_token, high=7), (3, 64)),
        "four_bits_in_groups": call(layer(F.linear, (5, 64), by_token, high=7, group=32), (3, 64)),
        "one_group": call(layer(F.linear, (5, 32), by_token, high=7, group=32), (3, 32)),
        "weight_alone": call(layer(F.linear, (5, 64), lambda x: x), (3, 64)),
        "groups_alone": call(layer(F.linear, (5, 64), lambda x: x, high=7, group=16), (2, 3, 64)),
        "conv": call(layer(F.conv2d, (6, 4, 3, 3), by_tensor), (2, 4, 6, 6)),
        "patches": call(layer(lambda *x: F.conv2d(*x, 3), (6, 4, 3, 3), by_tensor), (2, 4, 6, 6)),
        "flat_patches": call(layer(lambda *x: F.conv2d(*x, (1, 3)), (6, 4, 1, 3), by_tensor), (2, 4, 6, 6)),
        "pointwise": call(layer(F.conv2d, (6, 4, 1, 1), by_tensor), (2, 4, 6, 6)),
        "conv_padded": call(layer(lambda *x: F.conv2d(*x, 2, 1), (6, 4, 3, 3), by_tensor), (3, 4, 7, 7)),
        "conv1d": call(layer(lambda *x: F.conv1d(*x, 1, 1), (6, 4, 3), by_tensor, F.relu), (2, 4, 9)),
    }
