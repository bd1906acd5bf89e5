import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.flows import cond, mapped, repeat, scan
from tests.kit import Model, every_dialect, optimized, randn, unchanged, weight
from tests.quantizing import channel_parameters, codes, dq, q, q_channels

PERMUTES = ("permute", "transpose", "t", "mT")
last, first = lambda x: x.permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2).contiguous()


def permuted_bytes(rewrite):
    return [node.meta["val"].nbytes for node in rewrite.calls(*PERMUTES)]


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y * y.amax((1, 2), keepdim=True),
        lambda y: y - y.mean(0).sum(0),
        lambda y: torch.where(y > 0, y, y.argmax(-1, keepdim=True)),
        lambda y: y.softmax(-1).cumsum(1),
        lambda y: torch.cat([y, y.exp()], -1),
        lambda y: torch.mul(*y.split(2, 1)),
        lambda y: torch.stack(y.unbind(1)[::-1], 1),
        lambda y: F.pad(y, [1, 0, 0, 2]),
        lambda y: y[:, 1:, ::2].flip(1, 3),
        lambda y: y.flatten(1, 2).softmax(1).unflatten(1, (5, 4)),
        lambda y: y.repeat(1, 2, 1, 1).sort(1)[0],
        lambda y: y[:, :1].expand(2, 7, 5, 3).cumsum(1),
    ],
)
def test_permutes_cancel_across(between):
    assert optimized(lambda x: first(between(last(x))), randn(2, 3, 4, 5), by="layout").count(*PERMUTES) == 0


@every_dialect
def test_permutes_cancel_across_a_region_of_dynamic_size(dialect):
    def model(m, x):
        y = (last(x) * m.gain).softmax(-1)
        y = torch.cat([y, y.flatten(1, 2).cumsum(1).view(y.shape)], -1)
        return first(F.pad(y - y.mean((1, 2), keepdim=True), [0, 0, 1, 1]))

    dynamic = [{0: Dim("n", min=2, max=9), 2: Dim("h", min=2, max=9)}]
    rewrite = optimized(
        Model(model, gain=weight(3)), randn(2, 3, 4, 5), dialect=dialect, dynamic=dynamic, by="layout"
    )
    assert rewrite.count(*PERMUTES) == 0


def test_a_result_that_is_channels_last_stays_so():
    rewrite = unchanged(lambda x: last(x).softmax(-1).permute(0, 3, 1, 2), randn(2, 3, 4, 5))
    assert "memory formats" in rewrite.reasons("repair")


def test_a_per_channel_quantize_follows_its_axis():
    model = Model(lambda m, x: first(q_channels(last(x), m.scales, m.zeros, 3)), **channel_parameters(3))
    assert optimized(model, randn(2, 3, 4, 5), by="layout").count(*PERMUTES) == 0


@every_dialect
def test_a_product_swaps_its_factors(dialect):
    rewrite = optimized(
        lambda a, b: (a.mT @ b.mT).mT, randn(2, 3, 4), randn(2, 5, 3), dialect=dialect, by="layout"
    )
    assert rewrite.count(*PERMUTES) == 0


def test_a_constant_changes_layout_for_free():
    rewrite = optimized(
        Model(lambda m, x: first(last(x) + m.w), w=weight(4, 5, 3)), randn(2, 3, 4, 5), by="layout"
    )
    assert rewrite.count() == 1


def test_the_permute_that_must_stay_goes_where_it_moves_the_fewest_bytes():
    assert permuted_bytes(optimized(lambda x: x.mT.exp().sum(0), randn(8, 3, 4), by="layout")) == [4 * 12]
    assert permuted_bytes(optimized(lambda x: q(x.mT.exp()), randn(3, 4))) == [12]
    assert permuted_bytes(optimized(lambda x: dq(x).exp().sin().mT, codes(3, 4))) == [12]


def test_readers_share_one_conversion_and_a_join_needs_one():
    fork = optimized(
        lambda x: (x.exp().t(), x.sin().t(), x.cos().t()), randn(3, 4), dialect="core", by="layout"
    )
    join = optimized(lambda x, y: (x.t() * y.t()).softmax(0), randn(3, 4), randn(3, 4), by="layout")
    assert (fork.count(*PERMUTES), join.count(*PERMUTES)) == (1, 1)


@pytest.mark.parametrize(
    "between",
    [
        lambda a, b: (a.exp() * 2 + b).sin(),
        lambda a, b: a.sin() * a.cos(),
        lambda a, b: torch.cat([a, b.exp()]),
    ],
    ids=["join", "fork", "cat"],
)
def test_permutes_cancel_across_work_on_the_axes_that_they_moved_flattened(between):
    model = lambda x, y: between(x.mT.flatten(1), y.mT.flatten(1)).unflatten(1, (4, 3)).mT
    dynamic = [{0: Dim("n", min=2, max=9)}] * 2
    assert (
        optimized(model, randn(2, 3, 4), randn(2, 3, 4), dynamic=dynamic, by="layout").count(*PERMUTES) == 0
    )


def test_three_layouts_come_down_to_one():
    def model(x):
        y = x.permute(1, 2, 0).softmax(0) + x.permute(2, 0, 1).cumsum(0).permute(2, 0, 1)
        return y.permute(0, 2, 1).softmax(2).permute(1, 0, 2)

    assert optimized(model, randn(3, 3, 3), by="layout").count(*PERMUTES) == 0


@every_dialect
def test_a_carry_keeps_one_layout_across_trips(dialect):
    def model(x, xs):
        body = lambda c, row: ((c.t() * row).softmax(0).t().contiguous(), c.sum())
        return scan(body, [x], xs)

    rewrite = optimized(model, randn(3, 4), randn(6, 4, 3), dialect=dialect, by="layout")
    assert all(node.graph is rewrite.after.graph for node in rewrite.calls(*PERMUTES))


def test_a_while_loop_runs_in_the_layout_that_its_body_wants_even_for_no_trip():
    model = lambda n, x: repeat(n, lambda c: F.layer_norm(c.t(), [3]).t().contiguous(), [x.t().contiguous()])[
        0
    ].t()
    calls = [(torch.tensor(n), randn(4, 3)) for n in (2, 0)]
    assert optimized(model, *calls[0], calls=calls, by="layout").count(*PERMUTES) == 0


def test_branches_agree_on_their_layout():
    branches = [lambda x, f=f: f(x.t(), [3]).t().contiguous() for f in (F.layer_norm, F.rms_norm)]
    model = lambda x: cond(x.sum() > 0, *branches, x.t().contiguous()).t()
    assert optimized(model, randn(4, 3), by="layout").count(*PERMUTES) == 0


def test_the_rows_of_a_map_change_layout_together():
    model = lambda xs: mapped(lambda row: F.layer_norm(row.t(), [3]).t(), xs.mT).mT
    assert optimized(model, randn(2, 4, 3), by="layout").count(*PERMUTES) == 0


def test_the_report_says_why_each_permute_stays():
    model = Model(lambda m, x: m.norm(last(m.conv(x))), conv=nn.Conv2d(3, 4, 3), norm=nn.LayerNorm(4))
    reasons = unchanged(model, randn(1, 3, 5, 6)).reasons("layout")
    assert "conv2d cannot work in the other layout, and layer_norm cannot" in reasons


@every_dialect
def test_a_transposed_image_goes_into_the_kernel(dialect):
    def body(m, x):
        return m.pool(m.conv(x.mT).relu()).mT.contiguous()

    layers = {"conv": nn.Conv2d(2, 3, (3, 2), (1, 2), (2, 0), (2, 1)), "pool": nn.MaxPool2d((2, 3), (1, 2))}
    rewrite = optimized(Model(body, **layers), randn(1, 2, 11, 8), dialect=dialect, by="layout")
    assert rewrite.count("permute", "mT", "transpose") == 0
