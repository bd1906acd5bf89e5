import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, TensorDataset

import exportslim
from exportslim.quantization.holdout import calls_for
from tests.kit import Model, export, randn


class Lookup(nn.Module):
    def forward(self, x, ids):
        return x + torch.arange(5.0)[ids][:, None]


X, IDS = randn(2, 3), torch.tensor([1, 4])


@pytest.fixture(scope="module")
def program():
    batch = {0: Dim("batch", max=8)}
    return torch.export.export(Lookup(), (X, IDS), dynamic_shapes=(batch, batch))


def reusing_a_buffer():
    buffer = X.clone()
    yield buffer, IDS
    buffer.zero_()


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: (X, IDS),
        lambda: [{"ids": IDS, "x": X}],
        lambda: [((X, IDS), {})],
        lambda: DataLoader(TensorDataset(X, IDS), batch_size=2),
        lambda: [(X.double().numpy().astype(">f8", order="F"), IDS.int().numpy())],
        reusing_a_buffer,
    ],
)
def test_calls_come_in_many_forms(program, inputs):
    with pytest.warns(UserWarning, match="little evidence"):
        (call,) = calls_for(program, inputs()).all
    torch.testing.assert_close(call.values, [X, IDS], rtol=0, atol=0)


def test_the_call_on_the_initial_state_is_never_held_out():
    program = export(Model(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(2, 3)), X)
    held_out = [calls_for(program, [(X,)] * count).held_out for count in range(2, 20)]
    assert all(each and 0 not in each for each in held_out)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([], "empty"),
        ("calls.npz", "load or tokenize"),
        ([(X, IDS), (X * torch.nan, IDS)], "Call 1: x holds NaN"),
        ([(randn(2, 4), IDS)], r"x has the shape \[2, 4\]"),
        ([(randn(9, 3), torch.zeros(9).long())], r"to 8\), 3\]"),
        ([(randn(3, 3), IDS)], r"ids has the shape \[2\]"),
        ([(X.byte(), IDS)], "x is torch.uint8"),
        ([(X.double() * 1e300, IDS)], "x is torch.float64"),
        ([(X, IDS + 0.5)], "ids is torch.float32"),
        ([(X, None)], "ids is a NoneType"),
        ([{"x": X, "labels": IDS}], "do not fit"),
        ([(X, IDS), (X, IDS + 1)], "fails on call 1: IndexError"),
        (itertools.repeat((X, IDS)), "more than 4096"),
    ],
)
def test_a_bad_input_is_named(program, inputs, words):
    with pytest.raises(exportslim.InputError, match=words):
        exportslim.quantize(program, inputs=inputs)
