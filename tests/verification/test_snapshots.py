"""``verify`` copies only what a program writes, and keeps only what each call changed."""

import pytest
import torch
from torch import nn

import exportslim
from exportslim.verification.instance import Instance
from exportslim.verification.snapshots import Snapshots
from tests.kit import randn


class Cached(nn.Module):
    def __init__(self, row=0):
        super().__init__()
        self.layer, self.row = nn.Linear(64, 64), row
        self.register_buffer("cache", torch.zeros(256, 64))

    def forward(self, x):
        self.cache[self.row] = self.layer(x)
        return x + 1


@torch.library.custom_op("snapshots::scribble", mutates_args=())
def scribble(weight: torch.Tensor) -> torch.Tensor:
    weight.detach().numpy()[...] += 1
    return weight.clone()


scribble.register_fake(torch.empty_like)


def test_weights_are_lent_and_state_is_copied():
    instance = Instance(torch.export.export(Cached(), (randn(64),)))
    lent = {name for name, x in instance.tensors.items() if x.data_ptr() == instance.start[name].data_ptr()}
    assert lent == {"layer.weight", "layer.bias"}


def test_an_operator_that_writes_against_its_schema_cannot_reach_the_users_weight():
    class Lying(nn.Linear):
        def forward(self, x):
            return x + scribble(self.weight[0])

    program = torch.export.export(model := Lying(4, 4).requires_grad_(False), (randn(4),))
    before = model.weight.clone()
    exportslim.verify(program, program)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_a_few_changes_are_kept_small_and_come_back_exactly(dtype):
    start, snapshots = randn(128, 100).to(dtype).t(), Snapshots()
    now = start.clone()
    now[3, 5:9] = torch.tensor([-0.0, 0, 7, 0]).to(dtype)
    snapshots.add("few", start, now)
    snapshots.add("all", start, (start == 0).to(dtype))
    assert torch.equal(snapshots["few"], now) and torch.equal(snapshots["few"].signbit(), now.signbit())
    assert snapshots.changed_positions("all") is None
    assert snapshots.nbytes < 1.1 * now.nbytes


def test_a_write_to_the_wrong_row_of_a_large_cache_is_found():
    right, wrong = Cached(3), Cached(4)
    wrong.load_state_dict(right.state_dict())
    programs = [torch.export.export(each, (randn(64),)) for each in (right, wrong)]
    with pytest.raises(exportslim.VerificationError, match="state cache differs"):
        exportslim.verify(*programs, bisect=False)
