"""Work that cannot fit is refused at its start, and long work says how long it has left."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import exportslim
from exportslim import progress, resources
from tests.kit import randn

pytest.importorskip("executorch")

CALLS = [(x,) for x in randn(4, 500, 100)]


@pytest.fixture
def program(monkeypatch):
    monkeypatch.setattr(resources, "LARGE", 0)
    return torch.export.export(nn.Linear(100, 100, bias=False), CALLS[0])


def test_the_tightest_limit_counts(tmp_path, monkeypatch):
    files = {
        "meminfo": "MemAvailable: 9000 kB\nSwapFree: 1 kB",
        "self/status": "Name:\tpython\nVmSize:\t1000 kB",
        "self/limits": "Max data size unlimited unlimited bytes\nMax address space 8000000 unlimited bytes",
        "self/cgroup": "0::/outer/inner",
        "groups/outer/inner/memory.max": "max",
        "groups/outer/memory.max": "5000000",
        "groups/outer/memory.stat": "anon 1000000\nfile 3000000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, path in (("_SYSTEM", "meminfo"), ("_PROCESS", "self"), ("_GROUPS", "groups")):
        monkeypatch.setattr(resources, name, tmp_path / path)
    assert resources.available_memory() == 4_001_024
    (tmp_path / "groups/outer/memory.max").write_text("max")
    assert resources.available_memory() == 8_000_000 - 1_024_000


def test_each_step_is_refused_before_it_runs_anything(program, monkeypatch):
    lowered, said = exportslim.lower(program), []
    monkeypatch.setattr(resources, "available_memory", lambda: 1000)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with progress.listening(said.append):
        with pytest.raises(
            exportslim.InputError, match=r"verify it needs at least 44\d kB .* 1 kB is available"
        ):
            exportslim.verify(program, lowered)
        with pytest.raises(exportslim.InputError, match="Calibrating needs at least 400 kB"):
            exportslim.quantize(program, inputs=CALLS, progress=said.append)
        with pytest.raises(exportslim.InputError, match=r"about 40 kB .* 2 kB free.*TMPDIR"):
            exportslim.lower(program)
    assert said == ["Optimizing"]


def test_the_command_refuses_before_it_lowers(program, monkeypatch, tmp_path, capfd):
    from exportslim.cli import main

    torch.export.save(program, tmp_path / "model.pt2")
    monkeypatch.setattr(resources, "available_memory", lambda: 1000)
    assert main(["optimize", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "model.pte")]) == 2
    said = capfd.readouterr().err
    assert "at least 40 kB" in said and "--no-verify" in said and "lowering" not in said.split("error:")[0]


def test_the_time_left_follows_the_pace_so_far(monkeypatch):
    monkeypatch.setattr(
        progress, "time", SimpleNamespace(monotonic=itertools.chain([0], range(0, 999, 60)).__next__)
    )
    said = []
    assert list(progress.track("Working", "abc", said.append)) == list(enumerate("abc"))
    assert said == [
        "Working (1 of 3)",
        "Working (2 of 3, about 2 min left)",
        "Working (3 of 3, about 60 s left)",
    ]


def test_lowering_and_verifying_say_how_far_they_are(program):
    said = []
    with progress.listening(said.append):
        exportslim.verify(program, exportslim.lower(program))
    assert said[0].startswith("Stage 1 of") and said[-1].startswith("Running the file (")
