"""Holding a ``.pte`` to what eager gives."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import export


def both_signs(*shape):
    """Calls whose input sums to more than zero, to less, and to more again."""
    return [(sign * (torch.rand(shape) + 0.1),) for sign in (1, -1, 1)]


def assert_runs_like(model, pte, calls, method="forward", tolerance=1e-4):
    eager, loaded = copy.deepcopy(model), LoadedMethod(pte, method)
    for inputs in calls:
        with torch.no_grad():
            want = [torch.as_tensor(leaf) for leaf in tree_leaves(eager(*inputs))]
        got = [torch.as_tensor(leaf) for leaf in loaded(*inputs)]
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def lower_and_check(model, calls, target="xnnpack", dynamic=None, **options):
    lowered = exportslim.lower(export(model, *calls[0], dynamic=dynamic), target, **options)
    assert_runs_like(model, lowered.buffer, calls)
    return lowered


def loaded_twice(pte, *inputs):
    """Return the method loaded on an arena in which an earlier load of it has run."""
    from executorch.extension.pybindings.portable_lib import _load_program_from_buffer

    program = _load_program_from_buffer(pte)
    program.load_method("forward")(inputs)
    method = program.load_method("forward")
    return lambda *inputs, _alive=(pte, program): method(inputs)


def undelegated(lowered):
    return {call.operator for call in lowered.report.lowering.undelegated}


def stock_partitioner():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()
