"""Slips in a target of the user's own are named."""

from dataclasses import replace

import pytest
import torch

import exportslim
from tests.kit import export, needs_executorch, optimized, randn
from tests.quantizing import Q, dq, q

GENERIC = exportslim.get_target("generic")


@pytest.mark.parametrize(
    "field", [{"passes": [print]}, {"partitioners": [object()]}, {"before_partitioning": print}]
)
def test_a_field_of_the_wrong_shape_is_named(field):
    with pytest.raises(exportslim.InputError, match=f"target's {next(iter(field))} must be"):
        replace(GENERIC, **field)


@pytest.mark.parametrize("cost", [None, -1])
def test_a_cost_must_be_a_number_that_is_not_negative(cost):
    with pytest.raises(exportslim.PassError, match=f"cost function gave {cost} for sin"):
        exportslim.optimize(export(torch.sin, randn(3)), replace(GENERIC, cost=lambda work: cost))


@needs_executorch
def test_a_step_must_return_the_program():
    with pytest.raises(exportslim.InputError, match="returned None"):
        exportslim.lower(export(torch.sin, randn(3)), replace(GENERIC, before_partitioning=[lambda _: None]))


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256", "cortex-m55"])
def test_on_a_microcontroller_a_strided_slice_goes_before_the_quantize(target):
    model = lambda x: q(dq(q(dq(q(x))[:, :, ::2, ::2])).sigmoid())
    assert set(optimized(model, randn(1, 3, 32, 32), target=target).shapes(Q)) == {(1, 3, 16, 16)}
