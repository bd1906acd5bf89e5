"""The runner itself. These tests run only where ``--cpu`` names a processor."""

import pytest
import torch

import exportslim
from tests import phone
from tests.kit import export, randn


def test_values_come_back_as_they_went_and_counts_repeat(emulated):
    inputs = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.arange(3)
    pte = exportslim.lower(export(lambda x, n: (x * 2, n > 0), *inputs)).buffer
    for cpu in emulated:
        with phone.load(pte, cpu) as program:
            first, second, third = (program.call("forward", *inputs) for _ in range(3))
        torch.testing.assert_close(first.outputs, [inputs[0] * 2, inputs[1] > 0], check_stride=True)
        assert second.instructions == third.instructions
        assert bool(second.instructions) == (cpu in phone.CPUS)


def test_a_failure_of_the_runtime_is_raised_with_its_log(emulated):
    with (
        phone.load(b"no program" * 10, emulated[0]) as program,
        pytest.raises(RuntimeError, match="loading failed"),
    ):
        program(())
