"""Faults that random programs found around writes in place."""

import torch
from torch.export import Dim

from tests.fuzz.metadata import nodes_without_provenance, untrue_values
from tests.kit import Model, checked, export, optimized, randn


def test_a_write_through_an_undeclared_alias_reaches_the_input():
    rewrite = checked(lambda x: x.type_as(x).t().relu_() + 1, randn(2, 3))
    x = -torch.ones(2, 3)
    rewrite.after.module()(x)
    assert torch.equal(x, torch.zeros(2, 3))


def test_a_write_through_a_view_leaves_a_dynamic_size_dynamic():
    def body(x):
        y = x + x
        y.view(2, -1).mul_(2)
        return y + 1

    program = export(body, randn(4, 6), dynamic=[{1: Dim("n", min=4, max=9)}])
    rewrite = checked(program)
    for each in (program, rewrite.after):
        assert torch.equal(each.module()(torch.ones(4, 7)), torch.full((4, 7), 5.0))
        assert not next(iter(each.graph.nodes)).meta["val"].shape[1].node.expr.is_number


def test_a_buffer_keeps_its_format_when_a_tensor_of_another_is_copied_into_it():
    def body(m, x):
        m.state.copy_(x.contiguous(memory_format=torch.channels_last))
        return m.state.clone()

    rewrite = checked(Model(body, state=randn(2, 3, 4, 5)), randn(2, 3, 4, 5))
    assert rewrite.after.module()(randn(2, 3, 4, 5)).is_contiguous()
    assert not untrue_values(rewrite.after)


def test_results_that_functionalization_replays_or_copies_keep_their_source():
    def body(m, x):
        m.a.copy_(x)
        m.b[0].add_(1)
        return m.a.clone(), m.b.flatten()

    rewrite = checked(Model(body, a=randn(3), b=randn(2, 3)), randn(3))
    assert not rewrite.count("copy_", "add_")
    assert not nodes_without_provenance(rewrite.after)


def test_a_copy_of_an_input_that_must_stay_keeps_its_source():
    rewrite = optimized(lambda x: x.clone().clone(), randn(3), by="no_ops")
    assert rewrite.count("clone") == 1
    assert not nodes_without_provenance(rewrite.after)


def test_a_view_of_an_inputs_new_value_does_not_become_the_input():
    def body(x):
        x.copy_(x.exp().log().exp().clone())
        return x.expand(2, 3)

    rewrite = optimized(body, randn(2, 3), dialect="core")
    for program in (rewrite.before, rewrite.after):
        assert program.module()(x := randn(2, 3)).data_ptr() != x.data_ptr()


def test_the_copy_of_an_input_that_is_both_stored_and_returned_has_a_source():
    def body(m, x):
        m.state.copy_(x)
        return x, x.clone().clone().exp()

    rewrite = optimized(Model(body, state=randn(3)), randn(3))
    assert rewrite.count("clone") == 1
    assert not nodes_without_provenance(rewrite.after)


def test_a_written_buffer_with_no_elements_is_returned_without_a_copy():
    def body(m, x):
        return x.clone().exp(), m.state[:, ::3].relu_()

    assert optimized(Model(body, state=randn(8, 0)), randn(3)).count("clone") == 0


def test_a_write_becomes_a_value_once_the_dead_code_that_hindered_it_is_gone():
    def body(x):
        x[None]
        return x.permute(0, 1, 2).clamp_(-1, 1).clone()

    rewrite = optimized(body, randn(12, 4, 4).mT, dynamic=[{0: 2 * Dim("n", min=4, max=9)}])
    assert not rewrite.count("clamp_")
