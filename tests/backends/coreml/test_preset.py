import pytest
import torch
from torch import nn

import exportslim
from exportslim.backends.forms.ranks import highest_rank
from tests.backends.files import delegates, lowered_and_verified, operators, state_of
from tests.kit import Model, export, randn
from tests.lowering.running import undelegated

pytest.importorskip("coremltools")


def test_calls_that_it_refuses_or_fails_on_get_other_forms():
    def model(x, y, positions, rows):
        shuffled = x.reshape(2, 2, 3, 2, 2, 2).permute(5, 3, 1, 4, 2, 0).sin().flatten()
        sums = torch.add(y, y.cos(), alpha=2) * torch.ops.aten.add.Scalar(y, 2, 3)
        return shuffled, sums, y.argmax(), y.index_copy(1, positions, rows)

    program = export(model, randn(96), randn(2, 5, 3), torch.tensor([3, 1]), randn(2, 2, 3))
    lowered = lowered_and_verified(program, "coreml")
    (delegate,) = delegates(lowered)
    assert not undelegated(lowered) and max(map(highest_rank, delegate.original_module.graph.nodes)) <= 5


def test_a_norm_gets_the_epsilon_that_pytorch_defaults_to():
    lowered = lowered_and_verified(export(nn.RMSNorm(8), randn(2, 8) / 1000), "coreml")
    assert len(delegates(lowered)) == 1 and not undelegated(lowered)


def test_it_holds_only_the_state_that_it_holds_rightly():
    def body(m, x):
        return m.zeros.add_(x) * m.ones.add_(x) + m.steps.add_(1)

    model = Model(body, zeros=torch.zeros(4), ones=torch.ones(4), steps=torch.zeros(1, dtype=torch.int32))
    lowered = lowered_and_verified(export(model, randn(4)), "coreml", [(randn(4),) for _ in range(3)])
    assert state_of(delegates(lowered)[0].original_module) == {"zeros"}
    assert state_of(lowered.edge_programs["forward"]) == {"ones", "steps"}


def test_no_delegate_gets_a_copy_of_a_buffer_that_methods_share():
    total = torch.zeros(4)
    bodies = {"write": lambda m, x: m.total.add_(x) * 2, "read": lambda m, x: m.total * x}
    methods = {
        name: torch.export.export(Model(body, total=total), (randn(4),)) for name, body in bodies.items()
    }
    with pytest.warns(exportslim.LoweringWarning, match="share the buffer"):
        lowered = exportslim.lower(methods, "coreml")
    assert lowered.report.lowering.shared_state == ("total",)
    for method in methods:
        assert "total" not in delegates(lowered, method)[0].original_module.graph_signature.buffers


def test_quantize_stores_weights_as_int8_and_other_forms_are_refused_by_name():
    program = export(nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64)), torch.arange(4))
    quantized = exportslim.quantize(program, "coreml", scheme="weight_int8", max_error=1)
    (delegate,) = delegates(lowered_and_verified(quantized.program, "coreml"))
    assert sum("dequantize_per_channel" in name for name in operators(delegate.original_module)) == 2
    with pytest.raises(exportslim.InputError, match="another target: coreml has no kernel"):
        exportslim.lower(exportslim.quantize(program, scheme="int4", measure=False).program, "coreml")
