import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from exportslim.cli import main
from tests.verification.programs import export


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capfd):
    def run(*arguments):
        capfd.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run


@pytest.fixture
def new_process(tmp_path):
    """Runs Python where nothing has been imported or registered yet."""

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt2"
    program = export(lambda m, x: m.linear(x.t().t()).cumsum(0), linear=nn.Linear(4, 4))
    torch.export.save(program, path, extra_files={"labels.txt": "cat dog"})
    return path
