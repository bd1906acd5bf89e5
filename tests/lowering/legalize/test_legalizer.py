"""Programs whose operators the runtime lacks, on the runtime. ``legalization/`` checks each rule's values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, lower_and_check, stock_partitioner, undelegated

pytestmark = [needs_executorch, pytest.mark.filterwarnings("error::exportslim.LoweringWarning")]

ROUTES = {
    "own delegate": dict,
    "portable": lambda: {"target": "portable"},
    "partitioner": lambda: {"partitioner": stock_partitioner()},
}


def of(function, **parts):
    return Model(lambda _, *inputs: function(*inputs), **parts)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_rewrites_what_the_runtime_lacks_or_misreads(route):
    def body(x):
        return x.sort(1).indices, torch.fft.rfft(x).imag, x.cumsum(1)

    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    lower_and_check(of(body), [(x,)], **ROUTES[route]())


def test_a_large_gather_runs_on_a_faster_kernel():
    lowered = lower_and_check(of(lambda x, i: x.gather(1, i)), [(randn(40, 50), torch.randint(50, (30, 60)))])
    assert "index_select" in undelegated(lowered) and "gather" not in undelegated(lowered)


@pytest.mark.parametrize(
    ("dynamic", "other"),
    [
        (None, [2, 16, 4, 5, 5]),
        ([{0: Dim("batch", max=20)}], [17, 16, 4, 5, 5]),
        ([{2: Dim.DYNAMIC(min=3, max=9)}], [2, 16, 9, 5, 5]),
    ],
)
def test_a_convolution_of_volumes_with_many_channels(dynamic, other):
    calls = [(randn(*shape),) for shape in ([2, 16, 4, 5, 5], other)]
    lowered = lower_and_check(nn.Conv3d(16, 4, 3, padding=1), calls, dynamic=dynamic)
    assert "convolution" not in undelegated(lowered)


def test_complex_inputs_and_results_keep_their_infinities():
    z = torch.complex(torch.tensor([1, torch.inf, 0]), torch.tensor([-torch.inf, 2, -3]))
    lower_and_check(of(lambda z: torch.complex(z.imag, z.real)), [(z,)])


def test_a_spectrogram_and_its_inverse_over_a_dynamic_length():
    def body(m, x):
        return torch.istft(
            torch.stft(x, 16, 8, window=m.window, return_complex=True) * 2, 16, 8, window=m.window
        )

    calls = [(randn(1, 100),), (randn(1, 133),)]
    lower_and_check(
        Model(body, window=torch.hann_window(16)), calls, dynamic=[{1: Dim.DYNAMIC(min=64, max=200)}]
    )


def test_a_recurrent_layer_over_a_dynamic_length():
    from torch.export._patches import register_gru_while_loop_decomposition

    model, calls = Model(lambda m, x: m.gru(x), gru=nn.GRU(4, 6)), [(randn(n, 2, 4),) for n in (7, 20, 2)]
    with register_gru_while_loop_decomposition():  # or export fixes the length
        program = export(model, *calls[0], dynamic=[{0: Dim("length", min=2, max=20)}])
    assert_runs_like(model, exportslim.lower(program).buffer, calls)


def test_a_long_recurrent_layer_is_a_loop_whose_result_may_be_reshaped():
    model = Model(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.RNN(4, 6, batch_first=True), fc=nn.Linear(6, 2))
    assert lower_and_check(model, [(randn(1, 100, 4),)]).report.lowering.partitions <= 3


def test_a_threshold_then_suppression_then_the_best_few_even_of_none():
    ops = pytest.importorskip("torchvision.ops")

    def body(boxes, scores):
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        return boxes[ops.nms(boxes, scores, 0.3)[:5]]

    boxes = torch.rand(30, 2, 2).cumsum(1).flatten(1)
    lower_and_check(of(body), [(boxes, torch.rand(30) * most) for most in (1, 0.6, 0.1)])


def test_a_composite_operator_that_needs_a_loop():
    lower_and_check(of(lambda x: torch.linalg.matrix_norm(x, "nuc")), [(randn(3, 4),)])


def test_a_selection_from_two_elements_has_a_bound():
    lower_and_check(of(lambda x: x.masked_select(x > 0)), [(torch.tensor([1.0, x]),) for x in (2, -2)])


def test_convolutions_of_volumes_and_by_run_time_filters_reach_the_delegate():
    def body(m, x, filters):
        planes = m.conv(x)[0]
        return F.conv2d(planes, filters, None, (2, 1), 1, groups=2), F.conv_transpose2d(
            planes, filters, None, 2
        )

    model = Model(body, conv=nn.Conv3d(2, 4, 3, padding=1))
    lowered = lower_and_check(model, [(randn(1, 2, 8, 12, 13), randn(8, 4, 3, 2))])
    assert "convolution" not in undelegated(lowered)


def test_large_integers_keep_every_bit():
    def body(a, b):
        truncated = a.div(b, rounding_mode="trunc")
        return a % b, a % 1000003, a.fmod(b), truncated, b**21, 3 ** b.clamp(max=39), a.floor(), a >> 3

    a, b = torch.tensor([2**62 + 1, -(2**62) - 3, 2**53 + 1, -7]), torch.tensor([3, 7, -2, 2**40 + 1])
    got = LoadedMethod(exportslim.lower(export(body, a, b)).buffer)(a, b)
    assert [x.tolist() for x in got] == [x.tolist() for x in body(a, b)]


def test_positions_that_depend_on_data_may_count_from_the_end():
    x = randn(5, 6)
    lower_and_check(of(lambda x, i: (x[i], x[: i.item()])), [(x, torch.tensor(i)) for i in (2, -1, 0)])


def test_a_random_activation_is_fixed_in_evaluation():
    lower_and_check(Model(lambda m, x: m.act(x), act=nn.RReLU(0.1, 0.5)), [(randn(9),)])


def test_the_magnitude_of_a_negative_zero_is_positive():
    x = torch.tensor([-0.0, 0.0, -2.0, 4.0, -torch.inf])
    lower_and_check(Model(lambda m, x: 1 / x.abs()), [(x,)], "portable")


def test_a_fill_of_negative_zeros_keeps_their_sign():
    model = Model(lambda m, x: 1 / torch.full([x.shape[0], 2], -0.0))
    lower_and_check(model, [(randn(3),)], "portable", dynamic=[{0: Dim("rows", max=4)}])


@pytest.mark.parametrize("target", ["portable", "xnnpack", "xnnpack-stock"])
def test_padding_with_a_negative_zero_keeps_its_sign(target):
    model = Model(lambda m, x: 1 / torch.nn.functional.pad(x, (1, 2), value=-0.0))
    lower_and_check(model, [(torch.tensor([[0.0, -0.0, 2.0]]),)], target)


def test_alpha_scales_the_second_operand_of_a_sum():
    model = Model(
        lambda m, x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=2), torch.add(x.half(), y, alpha=2))
    )
    lower_and_check(model, [(torch.ones(1), randn(3, 6))], "portable")


def test_flash_attention_gives_the_log_of_its_sums():
    def body(q, k, mask):
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return *attend(q, k, k, is_causal=True), *attend(q, k, k, attn_mask=mask, scale=0.3)

    mask = torch.cat([randn(2, 5), torch.full([1, 5], -torch.inf)])
    lower_and_check(of(body), [(randn(1, 2, 3, 8), randn(1, 2, 5, 8), mask)])
