"""Large data waits in temporary files, and is never copied in memory."""

import copy
import gc
import os
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

import exportslim
from exportslim import spooling
from exportslim.backends.private import deferred_bytes
from exportslim.graph import origins, signature
from exportslim.graph.private import storage_id
from exportslim.spooling import Spool, spooled
from tests.kit import randn

pytest.importorskip("executorch")


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    for module in (spooling, signature):
        monkeypatch.setattr(module, "LARGE", 1 << 16)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(8192, 256), nn.Linear(256, 256)

    def forward(self, ids):
        return self.layer(self.table(ids)) @ self.table.weight.t()


def tied():
    return torch.export.export(Tied().requires_grad_(False), (torch.tensor([1, 8191]),))


def test_a_spool_keeps_its_bytes_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    spool = Spool.of(data := os.urandom(1 << 17))
    with open(path := spool.path, "rb") as file:
        assert file.read() == bytes(spool) == bytes(copy.deepcopy(spool)) == data
    assert not list(tmp_path.iterdir()) and Spool.of(b"few").path is None
    del spool
    assert not os.path.exists(path)


def test_a_full_disk_is_named():
    def fail(_):
        raise OSError(28, "No space left on device")

    with pytest.raises(exportslim.InputError, match=r"No space left.*TMPDIR"):
        Spool(1 << 20, fail)


def test_a_spooled_tensor_is_equal_and_can_be_written():
    tensor = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).bfloat16()
    mapped = spooled(tensor)
    assert mapped.stride() == tensor.stride() and spooled(mapped) is mapped
    assert torch.equal(mapped.mul_(2), tensor * 2)


@pytest.mark.parametrize("target", ["xnnpack", "portable"])
def test_lowering_and_saving_make_no_bytes_of_a_weight(target, tmp_path):
    if isinstance(deferred_bytes(lambda: [b""], 0, b""), bytes):
        pytest.skip("this ExecuTorch serializes only bytes")
    program = tied()
    exportslim.lower(program, target)  # Imports and caches would count too.
    tracemalloc.start()
    try:
        (lowered := exportslim.lower(program, target)).save(tmp_path / "model.pte")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < program.state_dict["table.weight"].nbytes / 2
    assert (tmp_path / "model.pte").read_bytes() == lowered.buffer


@pytest.mark.parametrize("target", ["xnnpack", "portable"])
def test_a_weight_that_changes_after_lowering_does_not_reach_the_file(target):
    program = tied()
    lowered, before = exportslim.lower(program, target), copy.deepcopy(program)
    for weight in program.state_dict.values():
        weight.zero_()
    assert lowered.pte.path
    assert exportslim.verify(before, lowered).subject == "the .pte on the runtime"


def test_a_large_external_constant_reaches_its_data_file():
    from executorch.exir import ExecutorchBackendConfig

    program, config = tied(), ExecutorchBackendConfig(external_constants=True)
    (data,) = exportslim.lower(program, "portable", backend_config=config).data_files.values()
    assert program.state_dict["table.weight"].numpy().tobytes() in data


def test_nothing_holds_a_weight_once_the_result_is_dropped():
    program = torch.export.export(nn.Linear(256, 256), (randn(2, 256),))
    weight = weakref.ref(program.state_dict["weight"].untyped_storage())
    exportslim.lower(program)
    del program
    gc.collect()
    assert weight() is None


def test_a_folded_weight_is_mapped():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(512, 512, bias=False))
    program = torch.export.export(model, (randn(2, 512),))
    result = exportslim.optimize(program, "xnnpack")
    (folded,) = {**result.program.state_dict, **result.program.constants}.values()
    assert not folded.untyped_storage().resizable()
    exportslim.verify(program, result)


def test_state_is_copied_once_within_a_lowering():
    given = {"cache": randn(4)}
    with origins.copying_once():
        first = origins.copied(given)
        second = origins.copied(first)
    states = given, first, second, origins.copied(second)
    given_id, first_id, second_id, later_id = (storage_id(each["cache"]) for each in states)
    assert first_id == second_id and len({given_id, first_id, later_id}) == 3


def test_copies_of_zeros_are_apart_and_tied_as_they_were():
    alone, shared = torch.zeros(512, 1024).t(), torch.zeros(2, 1 << 19)
    copies = origins.deep_copy({"alone": alone, "whole": shared, "part": shared[1], "minus": -alone})
    copies["alone"].add_(1)
    copies["part"].add_(1)
    assert copies["alone"].stride() == alone.stride() and not alone.any() and not shared.any()
    assert copies["whole"][1].all() and copies["minus"].signbit().all()
