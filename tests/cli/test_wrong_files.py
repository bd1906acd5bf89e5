"""Each ends with code 2 and one message that names the file, the cause and the fix."""

import os
import zipfile

import pytest
import torch
from torch import nn


def rewritten(model, path, change):
    with zipfile.ZipFile(model) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(*change(name, old.read(name)))


def replacing(old, new):
    return lambda path, model: rewritten(model, path, lambda name, data: (name, data.replace(old, new)))


def holding(data):
    return lambda path, model: path.write_bytes(data)


WRONG = {
    "does not exist. Check the path": lambda path, model: None,
    "is a folder. Pass the .pt2": lambda path, model: path.mkdir(),
    "is a pipe": lambda path, model: os.mkfifo(path),
    "is empty. Copy": holding(b""),
    "is cut short or damaged. Copy": lambda path, model: path.write_bytes(model.read_bytes()[:2000]),
    "git lfs pull": holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    "is a .pte, which is already lowered. Pass": holding(b"\x3c\0\0\0ET12eh00"),
    "is an ONNX model. Export": holding(b"\x08\x0a\x12\x07pytorch"),
    "is a safetensors file": holding(b'\x40\0\0\0\0\0\0\0{"weight":'),
    "is a pickle": holding(b"\x80\x02\x8a\x0a"),
    "is not a .pt2 archive. Make": holding(b"<html>Not found</html>"),
    "such as a state dict": lambda path, model: torch.save(nn.Linear(2, 2).state_dict(), path),
    "is a TorchScript model. Export": lambda path, model: torch.jit.trace(nn.ReLU(), torch.ones(1)).save(
        path
    ),
    "with no exported program": lambda path, model: zipfile.ZipFile(path, "w").close(),
    "named programs (encoder)": lambda path, model: rewritten(
        model, path, lambda name, data: (name.replace("model.json", "encoder.json"), data)
    ),
    "mine.cumsum.default, which is not registered. Name its module with --import": replacing(
        b"aten.cumsum", b"mine.cumsum"
    ),
    "aten.newer.default, which torch": replacing(b"aten.cumsum", b"aten.newer"),
    "It is damaged": replacing(b'"graph_module"', b"garbage"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_model_is_refused_and_the_old_output_survives(message, command, model, tmp_path):
    path, output = tmp_path / "wrong.pt2", tmp_path / "out.pt2"
    WRONG[message](path, model)
    output.write_bytes(b"old")
    outcome = command("optimize", path, "-o", output)
    (error,) = [line for line in outcome.err.splitlines() if not line.endswith("...")]
    assert outcome.code == 2
    assert error.startswith(f"error: {path} ")
    assert message in error
    assert output.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("-o", "absent/out.pt2", "a folder that exists"),
        ("-o", "", "it is a folder"),
        ("-o", "out.onnx", ".pt2 or .pte"),
        ("--report", "report.txt", ".json or .html"),
        ("--report", "absent/report.json", "a folder that exists"),
    ],
)
def test_a_wrong_destination_is_refused_before_any_work(option, name, message, command, model, tmp_path):
    outcome = command("optimize", model, "-o", tmp_path / "out.pt2", option, tmp_path / name)
    assert outcome.code == 2
    assert outcome.err.startswith("error: ")
    assert str(tmp_path / name) in outcome.err
    assert message in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["--target", "--disable", "--import"])
def test_an_unknown_name_is_refused(option, command, model, tmp_path):
    outcome = command("optimize", model, "-o", tmp_path / "out.pt2", option, "no_such_thing")
    assert outcome.code == 2
    assert "no_such_thing" in outcome.err
