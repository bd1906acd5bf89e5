"""A large ``.pt2`` is mapped, and loads as torch loads it."""

import zipfile

import pytest
import torch
from torch import nn

from exportslim.cli import archive
from tests.kit import randn


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "LARGE", 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).eval().bfloat16()
    model[2].weight = model[0].weight
    program = torch.export.export(model, (randn(2, 8).bfloat16(),))
    torch.export.save(program, path := tmp_path / "model.pt2", extra_files={"note": "kept"})
    return program, path


def assert_loads_as(program, path):
    loaded = archive.load(path)
    assert loaded.extra_files == {"note": "kept"}
    torch.testing.assert_close(dict(loaded.program.state_dict), dict(program.state_dict), rtol=0, atol=0)
    return loaded.program.state_dict


def test_the_weights_are_views_of_the_file_and_a_write_does_not_reach_it(saved):
    program, path = saved
    before, weights = path.read_bytes(), assert_loads_as(program, path)
    first, second = (weights[name].detach() for name in ("0.weight", "2.bias"))
    places = [before.index(x.view(torch.uint8).numpy().tobytes()) for x in (first, second)]
    assert second.data_ptr() - first.data_ptr() == places[1] - places[0]
    first.zero_()
    assert not weights["2.weight"].any() and path.read_bytes() == before


def test_an_archive_that_was_compressed_loads_too(saved, tmp_path):
    program, path = saved
    with (
        zipfile.ZipFile(path) as old,
        zipfile.ZipFile(tmp_path / "new.pt2", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_loads_as(program, tmp_path / "new.pt2")
