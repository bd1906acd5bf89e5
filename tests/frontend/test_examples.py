"""The examples in Python and in C++ generate from an exported folder."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import executorch
import pytest
import torch

import exportslim
from tests.frontend import tiny

EXAMPLES, WHEEL = Path(__file__).parents[2] / "examples", Path(next(iter(executorch.__path__)))
CAN_BUILD = shutil.which("c++") and (WHEEL / "lib" / "libexecutorch_backend_xnnpack.so").exists()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, tokenizer = tiny.decoder(), tiny.tokenizer(chat_template=tiny.TEMPLATE)
    app = tmp_path_factory.mktemp("example") / "app"
    return model, exportslim.export(model, app, context=256, chunk=4, preprocessor=tokenizer).folder


@pytest.mark.skipif(not CAN_BUILD, reason="needs a compiler, and a wheel of ExecuTorch with its libraries")
def test_the_cpp_example_builds_and_generates_what_transformers_does(exported, tmp_path):
    model, app = exported
    build = ["sh", EXAMPLES / "cpp" / "build.sh", tmp_path / "generate"]
    subprocess.run(build, env=os.environ | {"PYTHON": sys.executable}, check=True)
    prompt = list(range(10, 20))
    printed = subprocess.check_output([tmp_path / "generate", app / "model.pte", "6", *map(str, prompt)])
    want = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
    assert list(map(int, printed.split())) == want.tolist()


def test_the_chat_example_answers_from_a_folder(exported, monkeypatch, capfd):
    monkeypatch.chdir(exported[1].parent)
    monkeypatch.setattr("sys.argv", ["chat.py", "Hello"])
    runpy.run_path(str(EXAMPLES / "chat.py"))
    assert capfd.readouterr().out.strip()
