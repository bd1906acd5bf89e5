"""Faults that random programs found in how results get their memory back."""

import torch

from tests.fuzz.vocabulary import Q
from tests.kit import every_dialect, optimized, randn, unchanged


def test_the_permutes_that_restore_a_format_leave_nothing_for_a_second_run():
    def body(x, y):
        return x.mT.log_softmax(-2).mT.relu().reshape(1, 6, 1, -1), y.exp()[:1]

    rewrite = optimized(body, randn(1, 6, 3), randn(64, 64), by="layout")
    assert rewrite.count("clone") == 1
    unchanged(rewrite.after)


@every_dialect
def test_one_movement_in_two_spellings_is_fused_before_repair_spells_both_alike(dialect):
    def body(x, y):
        return x.view(-1, 4).sin() + x.flatten(0, 1).cos(), y.mT @ y + y @ y.permute(1, 0)

    rewrite = optimized(body, randn(2, 3, 4), randn(4, 4), dialect=dialect, by="duplicates")
    assert rewrite.count("view", "flatten", "reshape") == rewrite.count("mT", "permute") == 1
    unchanged(rewrite.after)


def test_movement_that_sinks_past_a_change_of_scale_joins_the_movement_before_it():
    def body(x, y):
        for scale, shape in ((0.25, [6, 4]), (0.25, [4, 6]), (0.5, [4, 6])):
            parameters = scale, 0, -128, 127, torch.int8
            codes = Q.quantize_per_tensor(x, *parameters)
            x = Q.dequantize_per_tensor(codes, *parameters).reshape(shape)
        return x, y.exp()[:1]

    rewrite = optimized(body, randn(2, 3, 4), randn(64, 64), target="xnnpack-stock")
    assert rewrite.count("reshape") == 1
    unchanged(rewrite.after, target="xnnpack-stock")


def test_an_empty_result_keeps_the_format_that_it_was_given():
    def body(x):
        return (x.clone() + 1).contiguous(memory_format=torch.channels_last)

    x = randn(3, 0, 0, 6)
    rewrite = optimized(body, x, by="no_ops")
    assert rewrite.after.module()(x).is_contiguous(memory_format=torch.channels_last)
