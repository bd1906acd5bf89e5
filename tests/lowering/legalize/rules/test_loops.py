"""The rules that emit a loop, with Python's own loop in its place."""

import itertools

import pytest
import torch

from tests.kit import randn

pytest.importorskip("executorch")

from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import RuleKind
from tests.lowering.legalize.rules.table import functions_of

aten = torch.ops.aten
EARLY = functions_of(RuleKind.EARLY)


@pytest.fixture(autouse=True)
def _eager_loops(monkeypatch):
    def while_loop(test, step, carries, operands):
        while test(*carries, *operands):
            carries = step(*carries, *operands)
        return carries

    monkeypatch.setattr(private, "while_loop", while_loop)


@pytest.mark.parametrize("name", [name[6:] for name in EARLY if "polynomial" in name and "." not in name])
def test_orthogonal_polynomials(name):
    x = torch.tensor([-3, -1, -0.7, 0, 0.2, 0.5, 1, 1.5, torch.nan]).double()[:, None]
    degrees = torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 6, 9, 20]).double()
    got, want = EARLY[f"aten::{name}"](x, degrees), getattr(aten, name)(x, degrees)
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 5), (7, 4), (64, 64)])
def test_singular_values_and_the_pseudoinverse(shape):
    full = randn(*shape)
    of_rank_one = full[..., :1].round() @ full[..., :1, :].round()
    for a, tolerances in itertools.product((full, of_rank_one, full * 0), ({}, {"atol": torch.tensor(1.0)})):
        torch.testing.assert_close(EARLY["aten::_linalg_svd"](a)[1], torch.linalg.svdvals(a.double()).float())
        got = EARLY["aten::linalg_pinv.atol_rtol_tensor"](a, **tolerances)
        torch.testing.assert_close(got, torch.linalg.pinv(a.double(), **tolerances).float())
