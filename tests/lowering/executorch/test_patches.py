"""Each patch is still needed: without it, ExecuTorch's file shows the fault that the patch names.

If one of these fails on a new release, the fault is gone there, and the patch can go with the last release
that has it.
"""

import pytest
import torch
from torch.export import Dim

import exportslim
from benchmarks.cases.mixtures import Mixture, gathered_by_bmm
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, randn
from tests.lowering.running import assert_runs_like, loaded_twice

exir = pytest.importorskip("executorch.exir")
pytestmark = pytest.mark.filterwarnings("ignore::exportslim.LoweringWarning")

ONE = torch.ones(4)


def lowered(programs, **config):
    return exportslim.lower(
        programs, "portable", backend_config=exir.ExecutorchBackendConfig(**config)
    ).buffer


def plans_of(pte):
    from exportslim.lowering.executorch.private import parsed

    return parsed(pte).execution_plan


def counter(**state):
    return Model(lambda m, x: m.count.add_(x) * 1, count=torch.zeros(4), **state)


def close_loops():
    def halve(x):
        return torch.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))

    with pytest.raises(Exception, match="while_loop"):
        exir.to_edge(export(halve, ONE)).to_executorch()
    names = [operator.name for operator in plans_of(lowered(export(halve, ONE)))[0].operators]
    return "exportslim::exit_unless" not in names


def resize_carries():
    def double(x):
        return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x * 2), (torch.tensor(0), x))[1]

    method = LoadedMethod(lowered(export(double, ONE, dynamic=[{0: Dim("n", max=8)}])))
    return method(ONE)[0].tolist() == [4] * 4


def expand_routed_calls():
    model = Mixture(gathered_by_bmm, experts=6, hidden=256)
    result = exportslim.lower(export(model, x := randn(1, 128)))
    assert_runs_like(model, result.buffer, [(x,)])
    return True


def make_room_for_views():
    class Loose(exir.passes.sym_shape_eval_pass.ConstraintBasedSymShapeEvalPass):
        """ExecuTorch's own bounds, which are looser than ours."""

    model = Model(lambda m, x: x.flatten(0, 2).cumsum(0).view(x.shape).cumsum(1))
    side = 2 * Dim("half", min=2, max=12)
    pte = lowered(export(model, randn(2, 6, 6, 5), dynamic=[{1: side, 2: side}]), sym_shape_eval_pass=Loose())
    assert_runs_like(model, pte, [(randn(2, 4, 4, 5),)])
    return True


def repair_named_state():
    def step(m, x):
        return torch.atan2(m.count.add_(x), m.other) + torch.atan2(m.count, m.same)

    other, same = (torch.nn.Parameter(torch.full((4,), value)) for value in (3.0, 7.0))
    model = Model(step, other=other, same=same, count=torch.full((4,), 7.0))
    assert_runs_like(model, lowered(export(model, ONE), emit_mutable_buffer_names=True), [(ONE,)])
    return True


def start_state():
    return loaded_twice(lowered(export(counter(), ONE)), ONE)(ONE)[0].tolist() == [1] * 4


def pad_state_arena():
    plans = plans_of(lowered({"add": export(counter(), ONE), "other": export(torch.sin, ONE)}))
    return plans[0].non_const_buffer_sizes[2] >= ONE.nbytes + 16


def require_shared_arenas():
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer

    module = _load_for_executorch_from_buffer(lowered(dict.fromkeys("ab", export(counter(), ONE))))
    module.run_method("a", (ONE,))
    try:
        return module.run_method("b", (ONE,))[0].tolist() == [2] * 4
    except RuntimeError:
        return True


CHECKS = [
    close_loops,
    resize_carries,
    expand_routed_calls,
    make_room_for_views,
    repair_named_state,
    start_state,
    pad_state_arena,
    require_shared_arenas,
]


def test_every_patch_has_a_check():
    from exportslim.lowering.executorch.patches import PATCHES

    assert [patch.__name__ for patch in PATCHES] == [check.__name__ for check in CHECKS]


@pytest.mark.parametrize("holds", CHECKS)
def test_the_file_is_right_with_the_patch_and_wrong_without(holds, monkeypatch):
    from exportslim.lowering.stages import emission

    assert holds()
    monkeypatch.setattr(emission, "PATCHES", [x for x in emission.PATCHES if x.__name__ != holds.__name__])
    with pytest.raises((AssertionError, RuntimeError)):
        assert holds()
