"""Each rule on real tensors, against the operator that it stands for."""

import itertools
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from tests.kit import randn

pytest.importorskip("executorch")

from exportslim.lowering.legalize.rules import volumes
from exportslim.lowering.legalize.rules.parts import Complex
from exportslim.lowering.legalize.rules.registry import RuleKind
from tests.lowering.legalize.rules.table import functions_of

aten = torch.ops.aten
REAL, COMPLEX = functions_of(RuleKind.PREFERRED, RuleKind.NEEDED), functions_of(RuleKind.ALWAYS)
NAN, INF = torch.nan, torch.inf
SPECIAL = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -2.5, 1e-30, 1e30, 30.0, -8.25])


def assert_same(operator, *args, rule=None, tolerance=1e-5, **kwargs):
    want = operator(*args, **kwargs)
    if rule is None and operator.name() in REAL and not getattr(args[0], "is_complex", bool)():
        rule = REAL[operator.name()]
    elif rule is None:
        rule = COMPLEX[operator.name()]
        args = tree_map_only(torch.Tensor, lambda x: Complex(x.real, x.imag) if x.is_complex() else x, args)
    for a, b in zip(tree_leaves(rule(*args, **kwargs)), tree_leaves(want), strict=True):
        if a is not None:
            close = (
                {"rtol": tolerance, "atol": tolerance} if b.dtype.is_floating_point or b.is_complex() else {}
            )
            torch.testing.assert_close(a, b, equal_nan=True, **close, msg=lambda text: f"{operator}: {text}")


def with_ties(*shape):
    """Few distinct values, with special ones among them."""
    return SPECIAL[torch.randint(8, shape)]


def test_sorting_keeps_the_order_of_ties_and_of_nan():
    x = with_ties(6, 40)
    for values, dim, flag in itertools.product((x, x.nan_to_num(), x > 0), (0, -1), (False, True)):
        assert_same(aten.sort.stable, values, stable=True, dim=dim, descending=flag)
        if values.is_floating_point():
            assert_same(aten.median.dim, values, dim, flag)
            assert_same(aten.nanmedian.default, values)
    assert_same(aten.kthvalue.default, randn(5, 9), 3)
    assert_same(aten.mode.default, torch.randint(3, (20, 9)))


def test_searching_puts_nan_where_eager_does():
    edges = torch.tensor([-INF, -1, 0, 0, 2, 2, 2, INF, NAN])
    for count, right in itertools.product(range(10), (False, True)):
        assert_same(aten.bucketize.Tensor, SPECIAL, edges[:count], right=right)
    rows = randn(3, 7)
    assert_same(aten.searchsorted.Tensor, rows, randn(3, 5), sorter=rows.argsort(), out_int32=True)
    assert_same(aten.histc.default, randn(100), 7, -1, 1)


def test_scans():
    for operator in (aten.cummax.default, aten.cummin.default):
        assert_same(operator, with_ties(30, 9), 1)
    assert_same(aten.cumprod.default, torch.tensor([1e-30, 1e30, 1e30, 0, INF]), 0)
    assert_same(aten.logcumsumexp.default, torch.tensor([-INF, -INF, 1, 1000, -3, INF, 2, NAN]), 0)


UNARY = "erfc erfinv lgamma digamma exp2 i0 angle signbit special_erfcx special_log_ndtr special_ndtri"


@pytest.mark.parametrize("name", [*UNARY.split(), "special_i0e", "special_i1e", "special_i1"])
def test_special_functions_are_right_to_single_precision(name):
    operator, sizes = getattr(aten, name).default, torch.logspace(-30, 1.5, 400, dtype=torch.float64)
    x = torch.cat([SPECIAL.double(), sizes, -sizes, 1 - sizes, randn(200).double() * 5])
    got, want = REAL[operator.name()](x), operator(x)
    at_a_root = 1e-8 if "gamma" in name else 1e-300
    torch.testing.assert_close(got, want, rtol=1e-6, atol=at_a_root, equal_nan=True)


BESSEL = [name[6:] for name in REAL if re.search("bessel_[jyk]|airy", name)]


@pytest.mark.parametrize("name", BESSEL)
def test_bessel_functions_on_both_sides_of_the_switch(name):
    x = torch.cat([SPECIAL[SPECIAL != 1e30], torch.linspace(-15, 40, 1000), torch.logspace(-20, 0, 50)])
    assert_same(getattr(aten, name).default, x.double(), tolerance=5e-6)  # eager's own error reaches 3e-6


def test_deformable_convolution():
    pytest.importorskip("torchvision")
    operands = randn(2, 4, 6, 7), randn(6, 2, 3, 2), randn(2, 24, 3, 5) * 2, randn(2, 12, 3, 5), randn(6)
    assert_same(torch.ops.torchvision.deform_conv2d.default, *operands, 2, 1, 1, 0, 1, 2, 2, 2, True)


def test_functions_of_two_operands_on_every_pair_of_special_values():
    for operator in (aten.hypot.default, aten.copysign.Tensor, aten.fmax.default, aten.fmin.default):
        assert_same(operator, SPECIAL[:, None], SPECIAL)
    assert_same(aten.nextafter.default, SPECIAL[:, None], SPECIAL, tolerance=0)
    assert_same(aten.frexp.Tensor, SPECIAL)
    assert_same(
        aten.gcd.default, torch.tensor([0, 12, -18, 1836311903]), torch.tensor([5, 0, 24, 1134903170])
    )
    exponents, starts = torch.tensor([0.5, 1, 1.5, 2, 3, 30]), torch.tensor([-2.5, -1, 0, 0.3, 4, 200])
    assert_same(aten.special_zeta.default, exponents[:, None].double(), starts.double())
    for order in (1, 2):
        assert_same(aten.polygamma.default, order, torch.tensor([0.1, 3, 50, -0.3, -4.75]).double())


@pytest.mark.parametrize("length", [1, 6, 15, 512, 600, 1031, 2 * 521])
def test_fourier_transforms_of_short_composite_and_prime_lengths(length):
    x, z = randn(2, length), randn(2, length, dtype=torch.complex64) * (1 + 2j)
    assert_same(aten._fft_r2c.default, x, [1], 1, True)
    assert_same(aten._fft_r2c.default, x, [0, 1], 1, False)
    assert_same(aten._fft_c2c.default, z, [1], 1, False)
    assert_same(aten._fft_c2r.default, torch.fft.rfft(x), [1], 2, length)


def test_short_time_transforms():
    x, window = randn(2, 203), torch.hann_window(24) + 0.1
    for hop, length in itertools.product((1, 8, 10), (None, 150)):
        assert_same(aten.stft.default, x, 32, hop, 24, window, True, None, True)
        spectrum = torch.stft(x, 32, hop, 24, window, return_complex=True)
        assert_same(
            aten.istft.default,
            spectrum,
            32,
            hop,
            24,
            window,
            True,
            False,
            None,
            length,
            rule=REAL["aten::istft"],
        )


def test_complex_arithmetic():
    a, b = (torch.complex(randn(4, 4), randn(4, 4)) for _ in range(2))
    for name in ["abs", "angle", "exp", "log", "sqrt", "sin", "cos", "sgn", "reciprocal"]:
        assert_same(getattr(aten, name).default, a)
    for operator in (
        aten.add.Tensor,
        aten.sub.Tensor,
        aten.mul.Tensor,
        aten.div.Tensor,
        aten.pow.Tensor_Tensor,
    ):
        for pair in ((a, b), (a, b.real), (a.real.abs(), b)):
            assert_same(operator, *pair)
    assert_same(aten.mm.default, a, b)
    assert_same(aten.abs.default, torch.tensor([1e30 + 1e30j, 0, complex(INF, 1), complex(1, NAN)]))


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_of_volumes(transposed):
    x = randn(2, 4, 7, 5, 6)
    kernels, windows = [(3, 2, 3), (1, 3, 3), (3, 1, 1)], [(1, 0, 1), (2, 1, 1), (3, 2, 2)]
    for kernel, (stride, padding, dilation), groups in itertools.product(kernels, windows, (1, 2)):
        window = (
            [stride, 1, 1],
            [padding, 0, 0],
            [dilation, 1, 1],
            transposed,
            [(stride - 1) * transposed, 0, 0],
        )
        weight = randn(4, 4 // groups, *kernel)
        assert_same(aten.convolution.default, x, weight, randn(4), *window, groups, rule=volumes.convolution)


def test_a_convolution_of_volumes_with_many_channels_multiplies_no_frame_of_padding():
    for depth, taps, stride, padding, dilation in itertools.product(
        (1, 2, 5), (2, 3), (1, 2), (0, 1, 3), (1, 2)
    ):
        if depth + 2 * padding > dilation * (taps - 1):
            window = [stride, 1, 1], [padding, 1, 1], [dilation, 1, 1], False, [0], 1
            operands = randn(2, 17, depth, 3, 3), randn(3, 17, taps, 2, 2), randn(3)
            assert_same(
                aten.convolution.default, *operands, *window, rule=volumes.convolution, tolerance=1e-4
            )
    with FlopCounterMode(display=False) as counter:
        volumes.convolution(
            randn(1, 17, 2, 3, 3), randn(1, 17, 3, 3, 3), None, [1], [1, 0, 0], [1], False, [0], 1
        )
    assert counter.get_total_flops() == 2 * (2 * 2) * (17 * 3 * 3)  # each of two frames reads two


def test_pooling_keeps_infinities_to_their_own_windows():
    x = randn(2, 3, 5, 7, 6)
    x[0, 0, 2, 3, 3], x[1, 2, 0, 0, 0] = INF, -INF
    for flag in (False, True):
        assert_same(aten.avg_pool3d.default, x, [2, 3, 2], [2, 2, 1], [1, 1, 0], flag, not flag)
        assert_same(
            aten.max_pool3d_with_indices.default, x.round(), [2, 3, 2], [2], [1, 1, 0], [1, 2, 1], flag
        )
    assert_same(aten.fractional_max_pool3d.default, x, [2, 3, 2], [3, 1, 4], torch.rand(2, 3, 3))
    assert_same(aten.fractional_max_pool2d.default, x[0].round(), [3, 2], [3, 4], torch.rand(3, 5, 2))
    assert_same(aten.avg_pool3d.default, torch.randint(-9, 9, x.shape), [3, 3, 2], [1])
    for size in ([2, 3, 4], [5, 1, 3], [7, 9, 6]):
        for operator in (aten._adaptive_avg_pool3d.default, aten.adaptive_max_pool3d.default):
            assert_same(operator, x, size)
        for operator in (aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default):
            assert_same(operator, x[0], size[1:])


@pytest.mark.parametrize("factor", [0.4, 1.05, 1.3, 2.0, 2.1])
def test_interpolation(factor):
    line, image, volume = randn(1, 2, 9), randn(1, 2, 9, 7), randn(1, 2, 5, 9, 7)
    for x, rank in ((line, 1), (image, 2), (volume, 3)):
        for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"):
            assert_same(getattr(aten, name).vec, x, None, [factor] * rank)
    smooth = {"linear1d": line, "bilinear2d": image, "bicubic2d": image, "trilinear3d": volume}
    for (name, x), corners in itertools.product(smooth.items(), (False, True)):
        assert_same(getattr(aten, f"upsample_{name}").vec, x, None, corners, [factor] * (x.dim() - 2))
    for operator in (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default):
        assert_same(operator, image, [int(9 * factor), 4], False)


def test_grid_sampling():
    for mode, padding, corners in itertools.product(range(3), range(3), (False, True)):
        assert_same(
            aten.grid_sampler_2d.default, randn(2, 3, 4, 5), randn(2, 3, 6, 2), mode, padding, corners
        )
        volume, grid = randn(1, 2, 3, 1, 5), randn(1, 2, 3, 4, 3)
        assert_same(aten.grid_sampler_3d.default, volume, grid, mode % 2, padding, corners)


def test_movement():
    x = randn(2, 3, 5, 6)
    for operator in (aten.reflection_pad2d.default, aten.replication_pad2d.default):
        assert_same(operator, x, [2, 0, -1, 3])
    assert_same(aten._pad_circular.default, x, [2, 6, 0, 1])
    for size, step in ((3, 1), (3, 2), (2, 4), (6, 3)):
        assert_same(aten.unfold.default, x, 3, size, step)
    for image in (x, x[0]):
        assert_same(aten.im2col.default, image, [3, 2], [1, 2], [1, 0], [2, 1])
    rows, columns = torch.tensor([[0], [-1]]), torch.tensor([1, -2, 0])
    for indices in ([None, rows, columns], [rows, None, None, columns], [None, None, rows]):
        assert_same(aten.index.Tensor, x, indices)
    assert_same(aten.nonzero_static.default, x > 2, size=6)
    assert_same(aten.flip.default, x, [0, -1])


def test_a_large_gather():
    x = with_ties(9, 20, 30)
    for dim, dtype in itertools.product((0, 1, -1), (torch.int64, torch.int32)):
        assert_same(aten.gather.default, x, dim, torch.randint(9, (7, 20, 11), dtype=dtype))
    assert_same(aten.gather.default, x.flatten(), 0, torch.randint(5400, (2000,)))


def test_scatters_that_reduce():
    x, index = randn(4, 5), torch.randint(4, (6, 3))
    for reduce, with_self in itertools.product(("sum", "mean", "prod", "amax", "amin"), (False, True)):
        assert_same(aten.scatter_reduce.two, x, 0, index, with_ties(6, 5), reduce, include_self=with_self)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [5, 7], ids=["ends at the last offset", "goes on past it"])
def test_bags_of_embeddings(dtype, length):
    table, offsets = randn(4, 5).to(dtype), torch.tensor([0, 2, 2, 5])
    words = torch.tensor([0, 1, 2, 2, 3, 1, 0])[:length]
    for mode, has_end, padding in itertools.product(range(3), (False, True), (-1, 1)):
        assert_same(
            aten._embedding_bag.default, table, words, offsets, False, mode, False, None, has_end, padding
        )


def test_matrices():
    a, b = randn(3, 5, 5), randn(3, 5, 2)
    a[0, 0, 0] = 0  # it needs pivoting
    for operator in (aten.linalg_inv_ex, aten._linalg_det, aten._linalg_slogdet, aten.linalg_matrix_exp):
        assert_same(operator.default, a, tolerance=1e-4)
    assert_same(aten._linalg_det.default, torch.zeros(3, 3))
    assert_same(aten._linalg_solve_ex.default, a, b, tolerance=1e-4)
    assert_same(aten.linalg_cholesky_ex.default, a @ a.mT + torch.eye(5))
    assert_same(aten.linalg_solve_triangular.default, a + 4 * torch.eye(5), b, upper=True)
    for operator, x in itertools.product((aten.linalg_qr, aten.linalg_lu, aten.geqrf), (b, b.mT)):
        assert_same(operator.default, x)
    assert_same(aten.linalg_householder_product.default, *torch.geqrf(b))
    assert_same(aten.ormqr.default, *torch.geqrf(b), a, False, True)
    assert_same(aten.linalg_lu_solve.default, *torch.linalg.lu_factor(a), b, adjoint=True, tolerance=1e-4)
    assert_same(aten.addbmm.default, randn(2), a, b, beta=2, alpha=3)
    assert_same(aten._trilinear.default, randn(4, 5), b, randn(4, 2), [1, 3], [0], [1, 2], [2, 3])


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers(kind):
    for bias in (False, True):
        is_lstm = kind is torch.nn.LSTM
        layer = kind(3, 4, 2, bias=bias, bidirectional=True, **({"proj_size": 2} if is_lstm else {}))
        state = [randn(4, 2, 2), randn(4, 2, 4)] if is_lstm else randn(4, 2, 4)
        operator = getattr(aten, layer.mode.lower()).input
        assert_same(operator, randn(2, 5, 3), state, list(layer.parameters()), bias, 2, 0, False, True, True)


def test_distributions_have_their_moments():
    x = torch.zeros(20_000)
    draws = {
        (3.0, 1 / 3): REAL["aten::uniform"](x, 2, 4),
        (0.25, 0.1875): REAL["aten::bernoulli.p"](x, 0.25),
        (0.5, 0.25): REAL["aten::exponential"](x, 2),
        (0.5, 1.25): REAL["aten::randint.low"](-1, 3, x.shape).float(),
        (1.5, 0.75): REAL["aten::multinomial"](torch.tensor([1.0, 0, 3]), 20_000, True).float(),
    }
    for moments, drawn in draws.items():
        assert (drawn.mean(), drawn.var()) == pytest.approx(moments, abs=0.03)
