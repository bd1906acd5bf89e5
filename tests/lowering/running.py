"""Building small models, and holding a ``.pte`` to what eager gives."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import exportslim
from exportslim.lowering.runtime import LoadedMethod


class Model(nn.Module):
    """``body(model, *inputs)`` over the given layers, parameters and buffers."""

    def __init__(self, body, **state):
        super().__init__()
        self.body = body
        for name, value in state.items():
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def both_signs(*shape):
    """Calls whose input sums to more than zero, to less, and to more again."""
    return [(sign * (torch.rand(shape) + 0.1),) for sign in (1, -1, 1)]


def export(model, inputs, **options):
    return torch.export.export(copy.deepcopy(model), inputs, **options)


def assert_runs_like(model, pte, calls, method="forward", tolerance=1e-4):
    eager, loaded = copy.deepcopy(model), LoadedMethod(pte, method)
    for inputs in calls:
        with torch.no_grad():
            want = [torch.as_tensor(leaf) for leaf in tree_leaves(eager(*inputs))]
        got = [torch.as_tensor(leaf) for leaf in loaded(*inputs)]
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def lower_and_check(model, calls, target="xnnpack", dynamic_shapes=None, **options):
    lowered = exportslim.lower(export(model, calls[0], dynamic_shapes=dynamic_shapes), target, **options)
    assert_runs_like(model, lowered.buffer, calls)
    return lowered


def undelegated(lowered):
    return {call.operator for call in lowered.report.lowering.undelegated}
