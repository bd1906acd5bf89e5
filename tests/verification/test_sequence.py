import pytest
import torch

import exportslim
from tests.kit import Model, needs_executorch, randn

pytestmark = needs_executorch


def methods_on(written, read):
    bodies = {"add": (lambda m, x: m.total.add_(x).sum(), written), "read": (lambda m, x: m.total * x, read)}
    return {
        name: torch.export.export(Model(body, total=total), (randn(64),))
        for name, (body, total) in bodies.items()
    }


@pytest.fixture(scope="module")
def methods():
    return methods_on(total := torch.zeros(64), total)


def in_turn(*names):
    return [(name, (randn(64),)) for name in names]


def test_a_method_sees_what_the_others_wrote(methods):
    lowered = exportslim.lower(methods, "portable")
    found = exportslim.verify(methods, lowered, in_turn("add", "add", "read", "add", "read"))
    assert [call.split(":")[0] for call in found.calls] == ["add", "add", "read", "add", "read"]
    assert not any("ran alone" in gap for gap in found.unchecked)
    assert "No call ran the method read" in exportslim.verify(methods, lowered, in_turn("add")).unchecked
    with pytest.raises(exportslim.InputError, match=r"\['add', 'read'\]"):
        exportslim.verify(methods, lowered, in_turn("write"))


def test_methods_share_what_is_one_tensor_or_is_shared_by_name(methods):
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    def lowered(shares):
        planner = MemoryPlanningPass(share_mutable_buffers=shares)
        config = ExecutorchBackendConfig(memory_planning_pass=planner)
        return exportslim.lower(unrelated, "portable", backend_config=config)

    unrelated, calls = methods_on(torch.zeros(64), torch.zeros(64)), in_turn("add", "add", "read")
    exportslim.verify(unrelated, lowered(True), calls)
    exportslim.verify(unrelated, apart := lowered(False), calls)
    with pytest.raises(exportslim.VerificationError, match="read, after 2 earlier calls"):
        exportslim.verify(methods, apart, calls)
