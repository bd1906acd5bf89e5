"""Choosing among algorithms under one budget."""

import pytest

from exportslim.backends.delegate import Algorithm
from exportslim.lowering.delegate.algorithms import best_within


def layer(**alternatives):
    return [Algorithm(name, growth, saving, None, None) for name, (growth, saving) in alternatives.items()]


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (0, [None, None, "free"]),
        (3, ["half", None, "free"]),
        (7, ["whole", None, "free"]),
        (40, ["whole", "half", "free"]),
        (77, ["whole", "whole", "free"]),
    ],
)
def test_each_byte_goes_where_it_saves_most(room, expected):
    layers = [
        layer(whole=(7, 0.5), half=(3, 0.3)),
        layer(whole=(70, 0.5), half=(30, 0.3)),
        layer(free=(0, 0.1)),
    ]
    assert [each and each.name for each in best_within(layers, room)] == expected
