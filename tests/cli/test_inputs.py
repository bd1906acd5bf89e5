import json

import numpy
import pytest
import torch
from torch import nn

from exportslim.cli.inputs import load_calls
from exportslim.errors import InputError
from tests.kit import Model, export, needs_executorch, randn


class Masked(nn.Module):
    def forward(self, x, mask):
        return x * mask


X, MASK = randn(12, 1, 3), torch.randint(2, (12, 1, 3))


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Masked(), (X[0], MASK[0]))


def safetensors(path):
    pytest.importorskip("safetensors.torch").save_file({"x": X, "mask": MASK}, path)


def folder(path):
    path.mkdir()
    (path / "._0.npz").write_text("what macOS leaves beside a file")
    (path / "README.txt").write_text("twelve calls")
    for index in range(12):
        numpy.savez(path / f"{index}.npz", x=X[index], mask=MASK[index])


GOOD = {
    "stacked.npz": lambda path: numpy.savez(path, mask=MASK, x=X),
    "joined.npz": lambda path: numpy.savez_compressed(path, x=X[:, 0], mask=MASK[:, 0]),
    "unnamed.npz": lambda path: numpy.savez(path, X.double(), MASK.int()),
    "calls.safetensors": safetensors,
    "list.pt": lambda path: torch.save(list(zip(X, MASK, strict=True)), path),
    "tuple.pt": lambda path: torch.save((X, MASK), path),
    "folder": folder,
}
BAD = {
    "keys.npz": (
        lambda path: numpy.savez(path, x=X, labels=MASK),
        r"\['x', 'labels'\].*takes \['x', 'mask'\]",
    ),
    "counts.npz": (lambda path: numpy.savez(path, x=X, mask=MASK[:5]), "different numbers of calls"),
    "shape.npz": (lambda path: numpy.savez(path, x=X[:, 0, :2], mask=MASK), r"\[12, 2\].*takes \[1, 3\]"),
    "nan.npz": (lambda path: numpy.savez(path, x=X / 0 * 0, mask=MASK), "Call 0: x holds NaN"),
    "none.npz": (lambda path: numpy.savez(path, x=X[:0], mask=MASK[:0]), "no calls"),
    "words.npz": (lambda path: numpy.savez(path, x=["a"], mask=MASK), "not numbers"),
    "one.npy": (lambda path: numpy.save(path, X), "1 unnamed arrays"),
    "module.pt": (lambda path: torch.save(nn.ReLU(), path), "Python objects"),
    "empty.npz": (lambda path: path.touch(), "cannot be read"),
    "table.csv": (lambda path: path.touch(), "one of: .npz"),
    "missing.npz": (lambda path: None, "No such file"),
    "folder": (lambda path: path.mkdir(), "no file of calls"),
}


@pytest.mark.parametrize("name", GOOD)
def test_each_form_gives_the_same_calls_in_order(program, tmp_path, name):
    GOOD[name](tmp_path / name)
    want = [(call, {}) for call in zip(X, MASK, strict=True)]
    torch.testing.assert_close(load_calls(tmp_path / name, program), want, rtol=0, atol=0)


LONE = {
    "any_name.npz": lambda path: numpy.savez(path, images=X),
    "an_array_a_call.npz": lambda path: numpy.savez(path, *X),
    "fortran.npy": lambda path: numpy.save(path, X.numpy().astype(">f8", order="F")),
    "with_gradients.pt": lambda path: torch.save(list(X.clone().requires_grad_()), path),
}


@pytest.mark.parametrize("name", LONE)
def test_a_lone_input_needs_no_name(tmp_path, name):
    LONE[name](tmp_path / name)
    calls = load_calls(tmp_path / name, torch.export.export(nn.ReLU(), (X[0],)))
    torch.testing.assert_close(calls, [((x,), {}) for x in X], rtol=0, atol=0)


@pytest.mark.parametrize("name", BAD)
def test_a_wrong_file_is_named_with_its_fault(program, tmp_path, name):
    write, words = BAD[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        load_calls(tmp_path / name, program)


def step(m, x):
    m.total.add_(x)
    return m.linear(m.total)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    model = Model(step, total=torch.zeros(16, 128), linear=nn.Linear(128, 256))
    torch.export.save(export(model, randn(16, 128)), folder / "model.pt2")
    numpy.save(folder / "calls.npy", numpy.random.default_rng(0).normal(size=(8, 16, 128)))
    return folder / "model.pt2", "--inputs", folder / "calls.npy"


@needs_executorch
def test_optimize_quantizes_on_the_given_calls(command, files, tmp_path):
    pte, report = tmp_path / "model.pte", tmp_path / "report.json"
    outcome = command(
        "optimize", *files, "-o", pte, "--quantize", "auto", "--max-error", 0.03, "--report", report
    )
    assert outcome.code == 0 and "2 calls held out" in outcome.out, outcome.err
    assert pte.stat().st_size < 2 * 128 * 256
    saved = json.loads(report.read_text())
    assert 0 < saved["quantization"]["error"] <= 0.03 and saved["lowering"]["partitions"]


@needs_executorch
def test_a_scheme_over_the_limit_writes_nothing(command, files, tmp_path):
    outcome = command("optimize", *files, "-o", tmp_path / "model.pt2", "--quantize", "int4")
    assert outcome.code == 1 and "Most at fault: linear" in outcome.err
    assert not list(tmp_path.iterdir())


def test_inputs_serve_plain_verification_and_an_error_needs_quantize(command, files, tmp_path):
    assert "the given inputs" in command("optimize", *files, "-o", tmp_path / "slim.pt2").out
    with pytest.raises(SystemExit, match="2"):
        command("optimize", *files, "-o", tmp_path / "slim.pt2", "--max-error", 0.1)


@needs_executorch
def test_bench_shows_time_against_position(command, files):
    outcome = command("bench", *files, "--rounds", 2, "--top", 4)
    assert "by position" in outcome.out and "6 to 7" in outcome.out, outcome.err


@needs_executorch
def test_quantizing_on_the_example_alone_warns(command, files, tmp_path):
    outcome = command("optimize", files[0], "-o", tmp_path / "model.pt2", "--quantize", "--max-error", 0)
    assert outcome.code == 0 and "warning: The error is measured on the one call" in outcome.err
    assert "Nothing was quantized" in outcome.out
