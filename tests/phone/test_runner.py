"""The runner itself. These tests run only where ``--cpu`` names a processor."""

import pytest
import torch

import exportslim
from tests import phone
from tests.kit import export, randn


@pytest.fixture(autouse=True)
def _needs_a_processor(cpus):
    if not cpus:
        pytest.skip("needs --cpu")


def test_values_come_back_as_they_went_and_counts_repeat(cpus):
    inputs = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.arange(3)
    pte = exportslim.lower(export(lambda x, n: (x * 2, n > 0), *inputs)).buffer
    for cpu in cpus:
        with phone.load(pte, cpu) as program:
            first, second, third = (program.call("forward", *inputs) for _ in range(3))
        torch.testing.assert_close(first.outputs, [inputs[0] * 2, inputs[1] > 0], check_stride=True)
        assert second.instructions == third.instructions
        assert bool(second.instructions) == (cpu in phone.CPUS)


def test_a_failure_of_the_runtime_is_raised_with_its_log(cpus):
    with (
        phone.load(b"no program" * 10, cpus[0]) as program,
        pytest.raises(RuntimeError, match="loading failed"),
    ):
        program(())
