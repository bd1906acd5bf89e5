"""Faults that random programs found in how results get their memory back."""

from tests.kit import optimized, randn, unchanged


def test_the_permutes_that_restore_a_format_leave_nothing_for_a_second_run():
    def body(x, y):
        return x.mT.log_softmax(-2).mT.relu().reshape(1, 6, 1, -1), y.exp()[:1]

    rewrite = optimized(body, randn(1, 6, 3), randn(64, 64), by="layout")
    assert rewrite.count("clone") == 1
    unchanged(rewrite.after)
