import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportslim
from exportslim import InputError, VerificationError
from exportslim.verification.inputs import read_calls
from exportslim.verification.trees import named_leaves
from tests.verification.programs import export, randn, verify_pair


class Keywords(nn.Module):
    def forward(self, pair, times, *, shift, negate):
        y = (pair["a"] + pair["b"][0]) * times + shift
        return -y if negate else y


def keywords_call():
    return ({"a": randn(2), "b": [randn(1)]}, 3), {"shift": randn(2), "negate": True}


def without_example(program):
    program.example_inputs = None
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def test_leaves_are_named_by_their_paths():
    assert named_leaves("out", {"a": (1, [2])}) == {"out['a'][0]": 1, "out['a'][1][0]": 2}


def test_nested_keyword_int_and_bool_arguments_come_from_the_example_or_the_caller():
    args, kwargs = keywords_call()
    program = torch.export.export(Keywords(), args, kwargs)
    result = exportslim.optimize(program)
    assert exportslim.verify(program, result).calls == ("the example inputs",) * 2
    reordered = dict(reversed(kwargs.items()))
    assert exportslim.verify(program, result, [(args, reordered)]).calls == ("the given inputs",) * 2


SPELLINGS = [
    lambda x: x,
    lambda x: (x,),
    lambda x: ((x,), {}),
    lambda x: [(x,)],
    lambda x: iter([[x.numpy()]]),
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_one_call_means_the_same_however_it_is_spelled(spell):
    program, x = export(lambda m, x: x + 1), randn(3, 4)
    for to_calibrate in (False, True):
        (call,) = read_calls(program, spell(x), to_calibrate)
        assert torch.equal(call.arguments["x"], x)
    assert len(exportslim.verify(program, program, spell(x)).calls) == 2


def test_a_call_on_which_the_original_fails_is_the_callers_fault():
    program = export(lambda m, x: m.table[x], torch.zeros(2).long(), table=randn(2, 3))
    with pytest.raises(InputError, match="original program fails"):
        exportslim.verify(program, program, torch.tensor([0, 5]))


@pytest.mark.parametrize("spell", [*SPELLINGS, lambda x: [(x,), x]])
def test_given_inputs_replace_the_example(spell):
    first, second = export(lambda m, x: x.clamp(max=50)), export(lambda m, x: x.clamp(max=60))
    exportslim.verify(first, second)
    with pytest.raises(VerificationError, match="the given inputs"):
        exportslim.verify(first, second, spell(torch.full((3, 4), 99.0)))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "is empty"),
        ((randn(3, 4),) * 2, r"takes args=\('x',\)"),
        (randn(9, 4), r"x has the shape \[9, 4\]"),
    ],
)
def test_inputs_that_do_not_fit_are_the_callers_fault(inputs, message):
    program = export(lambda m, x: x + 1)
    with pytest.raises(InputError, match=message):
        exportslim.verify(program, program, inputs)


def test_inputs_are_made_up_for_a_program_without_an_example():
    program = without_example(torch.export.export(Keywords(), *keywords_call()))
    assert exportslim.verify(program, exportslim.optimize(program)).calls[0] == "made-up inputs"


def test_made_up_inputs_are_valid_indices_within_the_dynamic_range():
    dims = {0: Dim("n", min=20, max=30)}
    program = without_example(
        export(lambda m, x: m.table[x], torch.zeros(25).long(), dims, table=randn(2, 3))
    )
    assert {"x of shape [20]", "x of shape [30]"} <= set(exportslim.verify(program, program).calls)


def test_an_example_of_zeros_does_not_hide_a_fault():
    with pytest.raises(VerificationError, match="on random values"):
        verify_pair(lambda m, x: x.flip(0), lambda m, x: x.flip(1), torch.zeros(3, 4))


def test_a_fault_at_another_size_is_found():
    with pytest.raises(VerificationError, match=r"on x of shape \[4, 4\]"):
        verify_pair(
            lambda m, x: x.sum(0),
            lambda m, x: (x * (torch.arange(x.shape[0]) < 3)[:, None]).sum(0),
            dims={0: Dim("n")},
        )


def test_sizes_that_are_equal_in_the_example_are_made_unequal():
    dims = {0: Dim("n"), 1: Dim("m")}
    with pytest.raises(VerificationError, match=r"on x of shape \[5, 6\]"):
        verify_pair(lambda m, x: x * x.shape[0], lambda m, x: x * x.shape[1], randn(4, 4), dims)


def test_a_narrower_range_is_a_fault():
    wide, narrow = (export(lambda m, x: x + 1, dims={0: Dim("n", max=most)}) for most in (9, 4))
    with pytest.raises(VerificationError, match=r"\[6, 4\], only the new program fails"):
        exportslim.verify(wide, narrow)


def test_derived_sizes_keep_their_relation():
    body = lambda m, x: x + 1
    checked = verify_pair(body, body, randn(6, 3), {0: 2 * (n := Dim("n", min=2, max=5)), 1: n})
    assert checked.calls[1:-1] == ("x of shape [4, 2]", "x of shape [8, 4]", "x of shape [10, 5]")


def test_a_size_that_the_original_refuses_is_reported_and_left_out():
    body = lambda m, x: x.view(-1, 4) + 1
    checked = verify_pair(body, body, randn(12), {0: Dim.AUTO})
    assert "x of shape [24]" in checked.calls
    assert any(line.startswith("The original refuses x of shape [13]") for line in checked.unchecked)
