"""A ``.pte`` runs with the data file of another model of the same architecture."""

import pytest
import torch
from torch import nn

import exportslim
from tests.kit import Model, export, randn, weight
from tests.lowering.running import undelegated

exir = pytest.importorskip("executorch.exir")


def layers(m, x):
    return (m.linear(m.conv(x).relu().flatten(1)) * m.gain).cumsum(1) + m.table.cumsum(0)


BODIES = {
    "flat": layers,
    "in a branch": lambda m, x: torch.cond(
        x.sum() > 0, lambda x: layers(m, x), lambda x: -layers(m, -x), (x,)
    ),
}


def lowered_with_new_weights(body, x):
    parts = {"conv": nn.Conv2d(3, 4, 3), "linear": nn.Linear(16, 64), "gain": weight(64), "table": weight(64)}
    model, config = Model(body, **parts), exir.ExecutorchBackendConfig(external_constants=True)
    return model, exportslim.lower(export(model, x), backend_config=config)


@pytest.mark.parametrize("name", BODIES)
def test_delegated_weights_can_be_swapped(name, tmp_path):
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    x = randn(1, 3, 4, 4).abs()
    (_, first), (other, second) = (lowered_with_new_weights(BODIES[name], x) for _ in range(2))
    assert not undelegated(first) & {"convolution", "addmm", "mm", "linear"}
    second.save(tmp_path / "model.pte")
    (tmp_path / "model.pte").write_bytes(first.buffer)
    (data,) = tmp_path.glob("*.ptd")
    loaded = _load_for_executorch(str(tmp_path / "model.pte"), str(data))
    for given in (x, -x):
        torch.testing.assert_close(loaded.forward([given])[0], other(given), atol=1e-4, rtol=1e-4)
