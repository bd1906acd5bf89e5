import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from tests.flows import cond, mapped, scan
from tests.kit import Model, checked, every_dialect, optimized, randn, unchanged, weight
from tests.quantizing import DQ, Q, channel_parameters, codes, dq, dq_channels, q

CONVOLUTIONS, PRODUCTS = ("conv1d", "conv2d", "convolution"), ("linear", "addmm", "mm", "matmul", "bmm")
LENGTH = [{1: Dim("length", min=3, max=32)}]


def sliced(model, *inputs, **options):
    return optimized(model, *inputs, by="slices", **options)


def elements(rewrite, *names):
    return [torch.Size(shape).numel() for shape in rewrite.shapes(*names)]


@pytest.mark.parametrize(
    ("part", "shape"),
    [
        (lambda y: y[:, -7:100:3], (2, 3)),
        (lambda y: y[1, 2:4], (1, 2)),
        (lambda y: y.narrow(1, -3, 2), (2, 2)),
        (lambda y: y.split([2, 3, 7], 1)[1], (2, 3)),
        (lambda y: y.chunk(4, 1)[3], (2, 3)),
        (lambda y: y.unbind(1)[5], (2, 1)),
    ],
)
def test_demand_starts_at_any_kind_of_slice(part, shape):
    assert sliced(lambda x: part(x.exp().sin()), randn(2, 12)).shapes("exp") == [shape]


@pytest.mark.parametrize(
    "through",
    [
        lambda y: y * y.new_ones(6, 1).cumsum(0) + y.new_ones(8).cumsum(0),
        lambda y: torch.where(y > 1, y, 0.0).double().int(),
        lambda y: y - y.mean(-1, keepdim=True),
        lambda y: y.amax(0, keepdim=True).sum(-1),
        lambda y: y.softmax(-1).cumsum(0),
        lambda y: F.rms_norm(F.layer_norm(y, [8]), [8]),
        lambda y: y.reshape(2, 6, 2, 4).permute(3, 1, 2, 0).flatten(2),
        lambda y: y.flatten(0, 1).tanh().view(2, 6, 8),
        lambda y: y[:, :, None].expand(2, 6, 3, 8).tanh(),
        lambda y: torch.cat([y, y.tanh()], 2),
        lambda y: F.pad(y, [1, 1, 2, 0]),
        lambda y: y.flip(0).roll(1, 2).topk(3)[0],
        lambda y: y + y.sin().cos(),
    ],
)
def test_a_slice_passes_through(through):
    assert elements(sliced(lambda x: through(x.exp())[:, 3], randn(2, 6, 8)), "exp") == [16]


@pytest.mark.parametrize(
    ("through", "reason"),
    [
        (lambda y: y.softmax(1), "softmax needs the whole of that axis"),
        (lambda y: y.cumsum(1), "cumsum needs the whole"),
        (lambda y: F.layer_norm(y, [6, 8]), "layer_norm needs the whole"),
        (torch.rand_like, "draws random numbers"),
        (torch.linalg.pinv, "linalg_pinv has no axis rule"),
        (lambda y: y, "it is an input"),
    ],
)
def test_the_report_says_where_a_slice_stopped_and_why(through, reason):
    assert reason in sliced(lambda x: through(x).exp()[:, 3], randn(2, 6, 8)).reasons("slices")


def test_a_tensor_that_another_reads_whole_is_not_computed_twice():
    rewrite = sliced(lambda x: ((y := x.exp()).sum(), y.sin()[:1]), randn(6, 8))
    assert elements(rewrite, "exp", "sin") == [48, 8] and "sum needs all of it" in rewrite.reasons("slices")


def test_distant_parts_are_computed_apart_and_overlapping_ones_together():
    far = sliced(lambda x: (y := x.exp().sin())[:2] + y[-3:-1], randn(20, 8))
    near = sliced(lambda x: (y := x.exp().sin())[:4] + y[1:5], randn(20, 8))
    assert (elements(far, "exp"), elements(near, "exp")) == ([16, 16], [40])


def test_a_slice_does_not_cross_a_join_where_that_would_copy_more_than_it_saves():
    rewrite = unchanged(lambda x, y: (x + y)[1:], randn(20, 8), randn(20, 8))
    assert "cost more than it saves" in rewrite.reasons("slices")


@pytest.mark.parametrize("has_other_reader", [False, True])
def test_a_slice_crosses_all_steps_of_dynamic_quantization_or_none(has_other_reader):
    ops, int8, w = torch.ops.quantized_decomposed, (-128, 127, torch.int8), weight(64, 16)

    def head(x):
        parameters = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        integers = ops.quantize_per_token(x, *parameters, *int8)
        last = F.linear(ops.dequantize_per_token(integers, *parameters, *int8, torch.float32), w)[:, -1]
        return (last, parameters[0]) if has_other_reader else last

    rewrite = checked(head, randn(1, 8, 16))
    assert elements(rewrite, *PRODUCTS) == [8 * 64 if has_other_reader else 64]


def test_a_strided_slice_stays_after_a_quantize_and_goes_before_a_dequantize():
    assert unchanged(lambda x: q(x)[::2], randn(16, 8)).shapes(Q) == [(16, 8)]
    assert sliced(lambda x: dq(x)[::2], codes(16, 8)).shapes(DQ) == [(8, 8)]


def test_the_targets_cost_places_the_slice():
    def costly_slices(work):
        return work.bytes * (100 if work.kind is exportslim.Kind.SLICE and work.dtype is torch.int8 else 1)

    target = dataclasses.replace(exportslim.get_target("generic"), cost=costly_slices)
    assert sliced(lambda x: dq(x).exp()[:2], codes(16, 8), target=target).shapes(DQ, "exp") == [
        (16, 8),
        (2, 8),
    ]


@every_dialect
def test_scales_and_zero_points_are_sliced_with_their_channels(dialect):
    model = Model(lambda m, x: dq_channels(x, m.scales, m.zeros, 1)[:, 1::3], **channel_parameters(9))
    rewrite = sliced(model, codes(4, 9), dialect=dialect)
    assert [tuple(t.shape) for t in rewrite.after.constants.values()] == [(3,), (3,)]


def test_a_qdq_pattern_is_crossed_whole():
    rewrite = sliced(lambda x: q(dq(x).exp())[:2], codes(16, 8))
    assert rewrite.calls("slice")[0].args[0].op == "placeholder" and rewrite.count() == 4


def test_a_slice_goes_into_an_embeddings_indices_and_columns():
    rewrite = sliced(
        Model(lambda m, i: m.table(i)[:, -1, :4], table=nn.Embedding(9, 16)), torch.randint(9, (2, 7))
    )
    assert rewrite.shapes("embedding") == [(2, 1, 4)] and rewrite.count("slice") == 1


@every_dialect
def test_output_channels_are_cut_from_the_weight(dialect):
    rewrite = sliced(
        Model(lambda m, x: m.fc(x).relu()[:, 2:8:2], fc=nn.Linear(5, 16)), randn(4, 5), dialect=dialect
    )
    assert rewrite.shapes(*PRODUCTS) == [(4, 3)] and rewrite.count() == 2


def test_a_large_tied_weight_is_not_stored_twice_for_a_slice():
    model = Model(lambda m, x, i: (F.linear(x, m.w)[:, :700], F.embedding(i, m.w)), w=weight(800, 400))
    unchanged(model, randn(2, 400), torch.tensor([1]))


class Block(nn.Module):
    def __init__(self, **attention):
        super().__init__()
        self.attention, self.norm = attention, nn.LayerNorm(8)
        self.q, self.k, self.up, self.down = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        q, k = (layer(x).unflatten(2, (2, 4)).transpose(1, 2) for layer in (self.q, self.k))
        x = x + F.scaled_dot_product_attention(q, k, k, **self.attention).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(self.norm(x))))


@every_dialect
@pytest.mark.parametrize("dynamic", [None, LENGTH], ids=["static", "dynamic"])
def test_the_last_token_alone_goes_through_a_causal_block(dialect, dynamic):
    model = Model(lambda m, x: m.block(x)[:, -1], block=Block(is_causal=True))
    rewrite = sliced(model, randn(2, 10, 8), dialect=dialect, dynamic=dynamic)
    assert sorted(elements(rewrite, "linear", "addmm")) == [16, 16, 16, 160]


@pytest.mark.parametrize("rows", [slice(0, 2), slice(3, 5), slice(1, None, 4)])
@pytest.mark.parametrize(
    "attention", [{"is_causal": True}, {"attn_mask": torch.eye(10).flip(0) < 1}], ids=["causal", "mask"]
)
def test_any_rows_of_queries_keep_their_part_of_the_mask(rows, attention):
    rewrite = sliced(Model(lambda m, x: m.block(x)[:, rows], block=Block(**attention)), randn(2, 10, 8))
    assert rewrite.shapes("scaled_dot_product_attention") == [(2, 2, len(range(10)[rows]), 4)]


def test_rows_and_columns_of_a_product_come_from_its_two_factors():
    assert sliced(lambda a, b: (a @ b)[1, :2, -3:], randn(3, 16, 8), randn(8, 16)).shapes("matmul") == [
        (1, 2, 3)
    ]


@every_dialect
def test_a_window_takes_its_halo_through_convolution_norm_and_pooling(dialect):
    layers = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3)
    )
    rewrite = sliced(
        Model(lambda m, x: m.f(x)[1:, :2, 2:4, 3:4], f=layers), randn(2, 2, 24, 24), dialect=dialect
    )
    assert rewrite.shapes(*CONVOLUTIONS) == [(1, 4, 8, 6), (1, 2, 2, 1)]


@pytest.mark.parametrize("part", [slice(0, 3), slice(-3, None), slice(0, None, 2), slice(1, None, 3)])
def test_a_window_at_the_border_keeps_its_padding_and_a_step_goes_into_the_stride(part):
    rewrite = sliced(Model(lambda m, x: m.f(x)[..., part], f=nn.Conv1d(4, 16, 3, padding=1)), randn(1, 4, 24))
    assert rewrite.shapes("conv1d")[0][2] <= len(range(24)[part]) + 1


def test_a_step_stays_out_of_a_stride_that_the_target_does_not_have():
    target = dataclasses.replace(exportslim.get_target("generic"), max_stride=2)
    rewrite = checked(
        Model(lambda m, x: m.f(x)[..., ::3], f=nn.Conv1d(4, 16, 3)), randn(1, 4, 24), target=target
    )
    assert rewrite.shapes("conv1d") == [(1, 16, 22)]


def test_channels_pass_through_a_depthwise_convolution_into_the_one_before():
    layers = nn.Sequential(nn.Conv1d(3, 8, 1), nn.Conv1d(8, 8, 3, groups=8), nn.AvgPool1d(2))
    rewrite = sliced(Model(lambda m, x: m.f(x)[:, 2:5], f=layers), randn(1, 3, 10))
    assert rewrite.shapes("conv1d") == [(1, 3, 10), (1, 3, 8)] and rewrite.count("slice") == 0


@pytest.mark.parametrize(
    "part", [0, -2, slice(-2, None), slice(None, 2), slice(None, None, 2), slice(1, -1)], ids=str
)
def test_a_slice_of_a_dynamic_length_moves(part):
    model = Model(lambda m, x: m.fc(x.exp()).sin()[:, part], fc=nn.Linear(8, 64))
    length = Dim.DYNAMIC if part == slice(None, None, 2) else Dim("length", min=5, max=32)
    assert sliced(model, randn(2, 8, 8), dynamic=[{1: length}]).shapes("linear")[0][1] < 8


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]], ids=["batch", "length", "both"])
def test_one_token_is_found_among_flattened_rows_of_dynamic_size(axes):
    def model(m, x):
        y = m.fc(x.exp().flatten(0, 1)).sin().view(*x.shape[:2], -1)
        return y[:, -1], y[:, 0]

    dynamic = [dict.fromkeys(axes, Dim.DYNAMIC(min=3))]
    assert (
        sliced(Model(model, fc=nn.Linear(8, 64)), randn(3, 7, 8), dynamic=dynamic).shapes("linear")
        == [(3, 64)] * 2
    )


def test_no_slice_is_given_a_dynamic_step():
    model = lambda x: x.flatten(0, 1).cumsum(0).exp().view(x.shape)[:, -1]
    rewrite = sliced(model, randn(2, 7, 8), dynamic=LENGTH)
    assert elements(rewrite, "exp") == [16] and len(rewrite.calls("slice")[0].args) == 4


@every_dialect
def test_a_slice_enters_both_branches_and_leaves_by_their_operand(dialect):
    model = lambda p, x: cond(p.sum() > 0, torch.sin, torch.cos, x.exp())[:2]
    assert elements(sliced(model, randn(1), randn(16, 8), dialect=dialect), "exp", "sin", "cos") == [16] * 3


def test_a_slice_enters_a_loop_by_what_it_stacks():
    assert sliced(lambda xs: mapped(torch.sin, xs)[:, :2], randn(3, 16)).shapes("sin") == [(2,)]


def test_a_slice_moves_inside_a_body_and_stops_at_a_carry():
    body = lambda total, row: (total + row, total.exp()[:2])
    rewrite = sliced(lambda x, xs: scan(body, [x], xs)[1], randn(16), randn(3, 16))
    assert rewrite.shapes("add", "exp") == [(16,), (2,)]


@pytest.mark.parametrize("may_skip", [True, False])
def test_a_step_goes_into_a_poolings_stride_past_its_kernel_only_if_the_target_allows(may_skip):
    target = dataclasses.replace(exportslim.get_target("generic"), pools_may_skip=may_skip)
    model = lambda x: (F.max_pool2d(x, 2, 2)[..., ::2, ::2], F.avg_pool2d(x, 2, 1)[..., ::2, ::2])
    rewrite = optimized(model, randn(1, 2, 16, 16), target=target, by="slices")
    strides = [node.args[2] for node in rewrite.calls("max_pool2d", "avg_pool2d")]
    assert strides == [[4, 4] if may_skip else [2, 2], [2, 2]]


@every_dialect
@pytest.mark.parametrize(
    ("part", "rows"),
    [
        (lambda y: y[:, :, 2:5], 3 * 4 * 3),
        (lambda y: y[:, 1:3], 3 * 2 * 12),
        (lambda y: y[1:, 1:3, 1::5], 2 * 2 * 3),
    ],
)
def test_a_cut_of_any_merged_axis_passes_through_the_merge(dialect, part, rows):
    layers = {"up": nn.Linear(8, 32), "norm": nn.LayerNorm(32), "down": nn.Linear(32, 8)}
    model = Model(lambda m, x: part(x + m.down(m.norm(m.up(x).relu()))), **layers)
    assert elements(sliced(model, randn(3, 4, 12, 8), dialect=dialect), *PRODUCTS) == [rows * 32, rows * 8]


@pytest.mark.parametrize("dynamic", [{0: Dim("batch", max=9)}, {1: Dim("length", min=6, max=64)}])
def test_a_cut_passes_through_a_merge_with_a_dynamic_factor(dynamic):
    model = Model(lambda m, x: m.down(m.up(x).relu())[:, 2:5], up=nn.Linear(8, 32), down=nn.Linear(32, 8))
    rewrite = sliced(model, randn(3, 24, 8), dialect="core", dynamic=[dynamic])
    assert rewrite.shapes(*PRODUCTS) == [(9, 32), (9, 8)]


def test_two_cuts_of_a_merged_axis_share_one_product_and_heads_are_cut_under_a_batch():
    model = Model(lambda m, x: (y := m.fc(x))[:, 2:5] + y[:, 4:7], fc=nn.Linear(64, 8))
    assert sliced(model, randn(3, 24, 64), dialect="core").shapes(*PRODUCTS) == [(15, 8)]
    heads = sliced(lambda a, b: (a @ b)[:, 1:3], randn(2, 8, 32, 16), randn(2, 8, 16, 32), dialect="core")
    assert heads.shapes(*PRODUCTS) == [(4, 32, 32)]


@every_dialect
def test_a_row_that_data_selects_is_not_computed_before_its_position(dialect):
    def model(x, mask):
        y, count = x.exp(), mask.sum().item()
        torch._check(count >= 1)
        torch._check(count <= 9)
        return y[count - 1]

    (exp,) = checked(model, randn(9, 8), torch.tensor([1, 1, 0]), dialect=dialect).calls("exp")
    assert exp.meta["val"].shape == (9, 8)
