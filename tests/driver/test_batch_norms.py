"""Scales and shifts by channel that fold into the convolution before them."""

import pytest
import torch
from torch import nn

from exportslim.graph.editor import Editor
from tests.kit import Model, count, export, randn
from tests.lowering.running import lower_and_check

pytest.importorskip("executorch")

LAYERS = {
    "plain": lambda: nn.Conv2d(4, 6, 3, bias=False),
    "grouped and transposed": lambda: nn.ConvTranspose2d(4, 6, 3, groups=2),
}
MAPS = {
    "frozen batch norm": (lambda m, y: y * m.scale + m.shift, 2),
    "reversed": (lambda m, y: m.shift + m.scale * y, 2),
    "standardized": (lambda m, y: (y - m.shift) / m.scale, 2),
    "by a number": (lambda m, y: y * 0.1, 1),
    "by column": (lambda m, y: y * m.columns[: y.shape[-1]], 0),
    "to a larger batch": (lambda m, y: y + m.batches, 0),
    "subtracted": (lambda m, y: m.shift - y, 0),
    "as a divisor": (lambda m, y: m.scale / (y * y + 1), 0),
    "with a factor": (lambda m, y: torch.add(y, m.shift, alpha=2), 0),
    "by zero": (lambda m, y: (y / m.zeros).clamp(-1, 1), 0),
    "read twice": (lambda m, y: y * m.scale + y, 0),
}


def mapped(layer, function):
    constants = {
        "scale": torch.rand(1, 6, 1, 1) + 0.5,
        "shift": randn(6, 1, 1),
        "zeros": torch.zeros(6, 1, 1),
    }
    constants |= {"columns": randn(10), "batches": randn(2, 6, 1, 1)}
    return Model(lambda m, x: function(m, m.layer(x)), layer=layer, **constants)


def folds_in(lowered):
    return sum("into the convolution before it" in change.text for change in lowered.report.changes)


@pytest.mark.parametrize("name", MAPS)
def test_lower_folds_only_what_varies_by_channel(name):
    function, folds = MAPS[name]
    assert folds_in(lower_and_check(mapped(LAYERS["plain"](), function), [(randn(1, 4, 8, 8),)])) == folds


@pytest.mark.parametrize(("name", "dialect"), list(zip(LAYERS, ["aten", "core"], strict=True)))
def test_quantize_rounds_the_folded_weights(name, dialect):
    from exportslim.quantization.preparation import prepared

    model, x = mapped(LAYERS[name](), MAPS["frozen batch norm"][0]), randn(1, 4, 8, 8)
    program = prepared(Editor(export(model, x, dialect=dialect)), takes_tables=True)
    assert count(program, "mul", "add") == 0
    torch.testing.assert_close(program.module()(x), model(x))
