"""Branches and loops that stock ExecuTorch refuses, or runs wrongly."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from tests.kit import Model
from tests.lowering.running import both_signs, lower_and_check

pytest.importorskip("executorch")


def test_neither_a_later_operator_nor_a_second_cond_overwrites_a_result():
    def body(_, x):
        keep, swap = lambda a, b: (a.clone(), b.clone()), lambda a, b: (b.clone(), a.clone())
        a, b = torch.cond(x.sum() > 0, keep, swap, (x.sin(), x.cos()))
        return torch.cond(x.sum() > 1, lambda v: v * 10, lambda v: v * 20, (x,)) + a.exp() - b

    lower_and_check(Model(body), both_signs(3, 4), "portable")


def test_carries_rotate():
    step = lambda carry, row: ((carry[1].clone(), carry[2].clone(), carry[0] + row), carry[0].clone())
    body = lambda _, x: scan(step, (x[0].clone(), x[1].clone(), x[2].clone()), x)
    lower_and_check(Model(body), both_signs(5, 4), "portable")


def test_a_loop_reads_views_of_its_carry_and_operands():
    def body(_, x):
        other = x.cos()
        step = lambda h, row: ((h.view(2, 2).sin() * other.view(2, 2, 3).sum(-1)).view(4) + row, h * 2)
        return scan(step, x[0].clone(), x)

    lower_and_check(Model(body), both_signs(3, 4), "portable")


def test_map_takes_and_returns_several_tensors():
    body = lambda m, x: map_rows(lambda rows: (m.fc(rows[0]), rows[0] * rows[1]), (x, x.sin()))
    lower_and_check(Model(body, fc=nn.Linear(4, 4)), both_signs(3, 4))


def test_trips_carries_and_rows_may_have_a_dynamic_size():
    body = lambda m, x: scan(lambda h, row: (m.fc(h + row), h * 2), x[0].clone(), x)
    calls = [(torch.randn(trips, batch, 4),) for trips, batch in ((3, 5), (9, 8), (2, 2))]
    lower_and_check(
        Model(body, fc=nn.Linear(4, 4)), calls, dynamic=[{0: Dim("trips", max=16), 1: Dim("n", max=8)}]
    )


def test_a_size_may_choose_the_branch():
    def body(m, x):
        rows = x.shape[0]
        return torch.cond(rows > 4, lambda v: m.fc(v).view(rows * 2, 2), lambda v: v.view(-1, 2) * 2, (x,))

    calls = [(torch.randn(rows, 4),) for rows in (3, 7, 2)]
    shapes = [{0: Dim("n", min=2, max=9)}]
    lower_and_check(Model(body, fc=nn.Linear(4, 4)), calls, dynamic=shapes)


def test_branches_may_return_different_sizes():
    body = lambda m, x: torch.cond(x.sum() > 0, lambda v: m.fc(v[:2]), lambda v: v * 2, (x,)).sin()
    lower_and_check(Model(body, fc=nn.Linear(4, 4)), both_signs(5, 4))


def test_channels_last_survives_a_branch():
    body = lambda m, x: x + torch.cond(x.sum() > 0, lambda v: m.conv(v), lambda v: v.sin(), (x,))
    calls = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in both_signs(1, 3, 4, 5)]
    lower_and_check(Model(body, conv=nn.Conv2d(3, 3, 1)), calls, "portable")


def test_a_permuted_operand_is_not_taken_for_channels_last():
    def body(m, x):
        x = x.permute(0, 3, 1, 2)
        return x + torch.cond(x.sum() > 0, lambda v: v.cos(), lambda v: v.sin(), (x,))

    lower_and_check(Model(body), both_signs(1, 4, 5, 3), "portable")


def test_a_loop_plans_no_memory_for_the_weights_that_it_reads():
    body = lambda m, ids: map_rows(lambda row: m.table(row).sin(), ids)
    model = Model(body, table=nn.Embedding(4096, 16))
    lowered = lower_and_check(model, [(torch.randint(4096, (3, 2)),)], "portable")
    assert lowered.report.lowering.planned_bytes < model.table.weight.nbytes / 10


@pytest.mark.parametrize(
    "cut", [lambda n: torch.sym_ite(n < 6, n, n + 1) % 2, lambda n: torch.sym_int(n / 4.5) % 2]
)
def test_a_loop_stacks_rows_of_any_size_that_is_known_before_it(cut):
    body = lambda _, x, y: map_rows(torch.sin, x[:, cut(y.shape[0]) :])
    calls = [(torch.randn(3, 8), torch.randn(n)) for n in (5, 4, 6, 9)]
    lower_and_check(Model(body), calls, "portable", dynamic=[None, {0: Dim.DYNAMIC(min=4, max=9)}])
