import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.kit import Model, every_dialect, optimized, randn, unchanged, weight

MOVES = ("permute", "transpose", "channel_shuffle")


def shuffle(x, groups=2):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for vector in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        vector.uniform_(0.5, 2)
    return layer


def folded(model, *inputs, **options):
    rewrite = optimized(model, *inputs, by="channel_order", **options)
    assert rewrite.count(*MOVES) == 0
    return rewrite


@every_dialect
def test_a_shuffle_crosses_per_channel_operators_into_the_next_weight(dialect):
    layers = {"depthwise": nn.Conv2d(6, 6, 3, groups=6), "norm": norm(6), "conv": nn.Conv2d(6, 4, 1)}
    model = Model(
        lambda m, x: m.conv(m.norm(m.depthwise(shuffle(x))).relu() * m.gain), gain=weight(6, 1, 1), **layers
    )
    folded(model, randn(2, 6, 5, 5), dialect=dialect)


@every_dialect
def test_a_shuffle_goes_up_into_the_weights_that_made_its_channels(dialect):
    model = Model(lambda m, x: shuffle(m.norm(m.conv(x)).relu(), 3), conv=nn.Conv2d(4, 6, 1), norm=norm(6))
    folded(model, randn(2, 4, 5, 5), dialect=dialect)


def test_the_operator_channel_shuffle_folds_too():
    model = Model(lambda m, x: m.conv(torch.channel_shuffle(x, 3)), conv=nn.Conv2d(6, 4, 1))
    folded(model, randn(2, 6, 5, 5))


@every_dialect
def test_a_flatten_order_goes_into_a_linear_layer_with_a_dynamic_batch(dialect):
    model = Model(lambda m, x: m.fc(x.permute(0, 2, 3, 1).tanh().flatten(1)), fc=nn.Linear(60, 7))
    folded(model, randn(2, 3, 4, 5), dialect=dialect, dynamic=[{0: Dim("batch", max=9)}])


def test_a_permute_of_a_linear_layers_outputs_goes_into_its_rows():
    model = Model(lambda m, x: m.fc(x).view(2, 3, 4).transpose(1, 2).contiguous(), fc=nn.Linear(5, 12))
    folded(model, randn(2, 5))


@every_dialect
def test_shuffles_between_splits_and_cats_all_vanish(dialect):
    def stage(m, x):
        for conv in m.units:
            kept, changed = x.chunk(2, 1)
            x = shuffle(torch.cat([kept, conv(changed).relu()], 1))
        return m.last(x)

    units = nn.ModuleList(nn.Conv2d(10, 10, 1) for _ in range(4))
    folded(Model(stage, units=units, last=nn.Conv2d(20, 3, 1)), randn(1, 20, 4, 4), dialect=dialect)


def test_a_residual_branch_follows_the_order_of_its_trunk():
    def block(m, x):
        x = shuffle(x)
        return m.last(x + m.inner(x))

    folded(Model(block, inner=nn.Conv2d(6, 6, 1), last=nn.Conv2d(6, 2, 1)), randn(1, 6, 4, 4))


def test_a_shuffle_folds_inside_a_branch():
    def body(m, x):
        return torch.cond(x.sum() > 0, lambda t: m.a(shuffle(t)), lambda t: m.b(t), (x,))

    x = randn(1, 6, 4, 4).abs()
    folded(Model(body, a=nn.Conv2d(6, 2, 1), b=nn.Conv2d(6, 2, 1)), x, calls=[(x,), (-x,)])


def test_another_reader_of_the_weight_still_sees_its_old_order():
    model = Model(lambda m, x: (m.conv(shuffle(x)), m.conv(x)), conv=nn.Conv2d(6, 4, 1))
    folded(model, randn(1, 6, 4, 4))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.grouped(shuffle(x)),
        lambda m, x: m.conv(shuffle(x).cumsum(1)),
        lambda m, x: m.conv(shuffle(x) + x),
        lambda m, x: (m.conv(y := shuffle(x)), y),
    ],
    ids=["groups", "an order that matters", "a join with the old order", "a result"],
)
def test_a_shuffle_stays_where_the_order_can_be_seen(body):
    model = Model(body, conv=nn.Conv2d(6, 4, 1), grouped=nn.Conv2d(6, 4, 1, groups=2))
    rewrite = unchanged(model, randn(1, 6, 4, 4), by="channel_order")
    assert "no weight takes" in rewrite.reasons("channel_order")


@every_dialect
def test_a_flatten_order_crosses_the_operators_between_permute_and_flatten(dialect):
    def head(m, x):
        return m.fc((x.permute(0, 2, 3, 1) * m.gain + m.offset).relu().flatten(1))

    model = Model(head, gain=weight(3), offset=weight(5, 1), fc=nn.Linear(60, 7))
    folded(model, randn(2, 3, 4, 5), dialect=dialect)
