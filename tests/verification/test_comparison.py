import pytest
import torch
from torch import nn

from exportslim import VerificationError
from tests.verification.programs import randn, verify_pair

LAST = torch.channels_last


def test_equal_programs_agree_exactly():
    checked = verify_pair(lambda m, x: x.t().t().log(), lambda m, x: x.log())
    assert checked.largest_error == 0
    assert str(checked).splitlines() == [
        "Same results: the new program matches the original program in 2 calls, on the example inputs.",
        "The two agree exactly.",
    ]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda m, x: (x + 1, x * 2, x), lambda m, x: (x + 1, x * 3, -x), r"output\[1\] differs"),
        (lambda m, x: {"y": x + 1}, lambda m, x: {"y": x + 2}, r"output\['y'\] differs"),
        (lambda m, x: x.sum(), lambda m, x: x.mean(), "output differs .* it was"),
        (lambda m, x: x + 1, lambda m, x: (x + 1).double(), "had dtype torch.float32 and has torch.float64"),
        (lambda m, x: x + 1, lambda m, x: (x + 1)[None], r"had shape \[3, 4\] and has \[1, 3, 4\]"),
        (lambda m, x: [x + 1], lambda m, x: [x + 1, x + 2], "the results were"),
        (lambda m, x: (x + 1, 2), lambda m, x: (x + 1, 3), r"output\[1\] was 2 and is 3"),
        (lambda m, x: x.log(), lambda m, x: x.log().nan_to_num(), "was nan and is 0"),
        (lambda m, x: x.argmax(1), lambda m, x: x.argmin(1), "output differs"),
        (lambda m, x: x > 0, lambda m, x: x > 9, "output differs"),
        (lambda m, x: x.long() + 2**60, lambda m, x: x.long() + (2**60 + 1), "output differs"),
        (lambda m, x: x.add_(1) * 1, lambda m, x: x + 1, "input x differs"),
        (lambda m, x: x + 1, lambda m, x: x.add_(1) * 1, "input x differs"),
        (lambda m, x: x.clone(), lambda m, x: x.view(3, 4), "output now shares memory with input x"),
        (
            lambda m, x: (x + 1, x + 1),
            lambda m, x: (y := x + 1, y),
            r"\[1\] now shares memory with output\[0\]",
        ),
        (lambda m, x: x.t().contiguous(), lambda m, x: x.t().clone(), "was contiguous in memory"),
        (lambda m, x: torch.rand(2) - torch.rand(2), lambda m, x: (y := torch.rand(2)) - y, "differs"),
        (lambda m, x: x + 0 * torch.rand(4), lambda m, x: x + 0, "the random generator"),
    ],
)
def test_the_first_difference_is_named(first, second, message):
    with pytest.raises(VerificationError, match=message):
        verify_pair(first, second)


def test_the_worst_element_is_named():
    bump = torch.zeros(3, 4).index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(0.5))
    with pytest.raises(VerificationError, match=r"element \[2, 1\] was 0 and is 0.5"):
        verify_pair(lambda m, x: x - x, lambda m, x: x - x + m.bump, bump=bump)


def test_a_lost_memory_format_is_a_fault():
    with pytest.raises(VerificationError, match="was channels_last in memory and is contiguous"):
        verify_pair(lambda m, x: x.clone(memory_format=LAST), lambda m, x: x.clone(), randn(2, 3, 4, 5))


def test_an_output_may_stop_sharing_memory():
    assert verify_pair(lambda m, x: x.view(4, 3), lambda m, x: x.view(4, 3).clone()).largest_error == 0


def test_an_output_may_not_become_the_state():
    with pytest.raises(VerificationError, match="shares memory with the program's state"):
        verify_pair(lambda m, x: m.table.clone(), lambda m, x: m.table.view(2), table=randn(2))


@pytest.mark.parametrize("state", [torch.zeros(4), nn.Parameter(torch.zeros(4), requires_grad=False)])
def test_a_lost_write_is_found_though_no_output_shows_it(state):
    with pytest.raises(VerificationError, match=r"In call 1.* state seen differs"):
        verify_pair(lambda m, x: (m.seen.add_(x[0]), x + 1)[1], lambda m, x: x + 1, seen=state)


def test_a_fault_that_needs_a_second_call_is_found():
    with pytest.raises(VerificationError, match="In call 2"):
        verify_pair(lambda m, x: m.sum.add_(x) * 1, lambda m, x: m.sum.copy_(x) * 1, sum=torch.zeros(3, 4))


def test_seeded_draws_agree():
    dropout = lambda m, x: nn.functional.dropout(x, 0.5)
    assert verify_pair(dropout, dropout).largest_error == 0
