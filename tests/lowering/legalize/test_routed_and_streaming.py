"""The operators of streaming, routed and quantization-aware models, on the runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export import Dim

from exportslim.runtime import LoadedMethod
from tests.kit import Model, needs_executorch, randn
from tests.lowering.running import lower_and_check, stock_partitioner, undelegated

pytestmark = [needs_executorch, pytest.mark.filterwarnings("error::exportslim.LoweringWarning")]

T = torch.tensor
ROUTES = {"own delegate": dict, "partitioner": lambda: {"partitioner": stock_partitioner()}}


@pytest.mark.parametrize("route", ROUTES)
def test_a_write_at_a_position_from_data(route):
    def body(m, x, position):
        at = position.item()
        m.rows[at] = x
        m.rows.select(1, at).add_(1)
        y = x * 2
        y[at] = 0
        return m.rows * 1, y

    calls = [(randn(5), T(at)) for at in (0, 3, -1, -4)]
    lowered = lower_and_check(Model(body, rows=torch.zeros(4, 5)), calls, **ROUTES[route]())
    for outside in (4, -5):
        with pytest.raises(RuntimeError):
            LoadedMethod(lowered.buffer)(randn(5), T(outside))


@pytest.mark.parametrize("route", ROUTES)
def test_a_write_of_a_span_from_data(route):
    def body(m, x, position):
        at = position.item()
        m.cache[:, at : at + 2] = x
        return m.cache * 1

    calls = [(randn(3, 2), T(at)) for at in (0, 4, 1, -3)]
    lowered = lower_and_check(Model(body, cache=torch.zeros(3, 6)), calls, **ROUTES[route]())
    for outside in (6, -2):
        with pytest.raises(RuntimeError):
            LoadedMethod(lowered.buffer)(randn(3, 2), T(outside))


@pytest.mark.parametrize(("mode", "lengths"), [("pointwise", (5, 9, 2)), ("generic", (5,))])
def test_an_associative_scan(mode, lengths):
    def combine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def body(m, x):
        forward = associative_scan(combine, (x.sigmoid(), x), 1, combine_mode=mode)[1]
        return forward, associative_scan(combine, (x.cos(), x), 0, reverse=True, combine_mode=mode)[1]

    dynamic = [{1: Dim.DYNAMIC(min=2, max=9)}] if len(lengths) > 1 else None
    lower_and_check(Model(body), [(randn(3, n),) for n in lengths], dynamic=dynamic)


def test_grouped_products_of_every_rank():
    def body(m, a, b, ends):
        return (
            F.grouped_mm(a, m.experts.mT, offs=ends),
            F.grouped_mm(m.experts, b, offs=ends),
            F.grouped_mm(a, b, offs=ends),
            F.grouped_mm(m.experts, m.experts.mT),
        )

    calls = [(randn(8, 8), randn(8, 8), T(ends).int()) for ends in ([4, 4, 8], [0, 4, 8], [8, 8, 8])]
    lower_and_check(Model(body, experts=randn(3, 4, 8)), calls)


def test_counting_with_a_bound_that_is_checked_or_follows_from_a_search():
    def body(m, scores, x, weights):
        counts, totals, exact = (
            torch.bincount(x, minlength=2),
            torch.bincount(x, weights),
            x.bincount(minlength=6),
        )
        torch._check(counts.shape[0] <= 6)
        torch._check(totals.shape[0] <= 6)
        torch._check(exact.shape[0] == 6)
        return counts, totals, exact, scores.topk(2).indices.flatten().bincount(minlength=3)

    calls = [(randn(3, 7), T(x), randn(4)) for x in ([0, 0, 0, 0], [5, 1, 1, 3], [2, 0, 2, 1])]
    lowered = lower_and_check(Model(body), calls)
    for outside in (6, -1):
        with pytest.raises(RuntimeError):
            LoadedMethod(lowered.buffer)(randn(3, 7), T([0, 1, 2, outside]), randn(4))


def test_fake_quantization():
    def body(m, x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, m.scales[0], m.zeros[0], -8, 7),
            torch.fake_quantize_per_channel_affine(x, m.scales, m.zeros, 0, -8, 7),
            torch.fake_quantize_per_channel_affine(x, m.scales, m.zeros + 0.3, 0, -8, 7),
            torch._fake_quantize_learnable_per_tensor_affine(x, m.scales[:1], m.zeros[:1] + 0.6, -8, 7),
            torch._fake_quantize_learnable_per_channel_affine(x, m.scales, m.zeros + 0.6, 0, -8, 7),
        )

    ties = (torch.arange(60.0).view(3, 20) - 30) / 8
    lower_and_check(
        Model(body, scales=T([0.25, 0.1, 0.5]), zeros=T([1, -2, 7]).int()), [(ties,), (randn(3, 20),)]
    )


@pytest.mark.parametrize("observes", [False, True])
def test_the_fused_modules_of_quantization_aware_training(observes):
    from torchao.quantization import pt2e

    make = pt2e.FusedMovingAvgObsFakeQuantize
    by_channel = make(
        pt2e.MovingAveragePerChannelMinMaxObserver,
        -128,
        127,
        dtype=torch.int8,
        qscheme=torch.per_channel_symmetric,
    )
    model = Model(lambda m, x: (m.whole(x), m.by_channel(x)), whole=make(), by_channel=by_channel)
    model(randn(4, 9) + T([[0], [5], [-5], [0]]))
    for module in (model.whole, model.by_channel):
        module.enable_observer(observes)
    lower_and_check(model.eval(), [(randn(4, 9) * gain,) for gain in (1, 30, 1)])


def test_an_index_out_of_range_fails_and_reads_no_neighbour():
    def body(x, at, i, j, to):
        return x.gather(1, at), x[i, j], x[0].scatter_reduce(0, to, x[1], "prod")

    good = [randn(40, 32), torch.randint(32, (40, 32)), *torch.randint(-32, 32, (2, 30)), torch.arange(32)]
    lowered = lower_and_check(Model(lambda m, *x: body(*x)), [good])
    assert not {"gather", "index"} & undelegated(lowered)
    for operand, outside in [(1, 32), (1, -1), (2, 40), (2, 2**59), (3, 32), (3, -33), (4, 32), (4, -1)]:
        bad = [x.clone() for x in good]
        bad[operand].view(-1)[5] = outside
        with pytest.raises(RuntimeError):
            LoadedMethod(lowered.buffer)(*bad)


def test_a_scatter_into_state_refuses_a_negative_index():
    def body(m, x, at):
        return m.cache.scatter_(1, at[:, :, None].expand(x.shape), x) * 1

    lowered = lower_and_check(Model(body, cache=torch.zeros(2, 4, 3)), [(randn(2, 1, 3), T([[3], [0]]))])
    assert "aten::index_put_" in lowered.report.lowering.kernels
    for outside in (4, -1):
        with pytest.raises(RuntimeError):
            LoadedMethod(lowered.buffer)(randn(2, 1, 3), T([[0], [outside]]))
