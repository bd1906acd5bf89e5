"""The command on a full disk, under signals and out of memory. Each of these would end the test's process."""

import signal
import sys

import pytest
import torch
from torch import nn

SCRIPT = """
import os, resource, signal, sys
from exportslim.cli import archive, main, optimize

def run(model="model.pt2"):
    print("code", main(["optimize", model, "-o", "out.pt2", "--no-verify"]), flush=True)

def limited(kind, limit, *model):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    run(*model)
    resource.setrlimit(kind, before)

def signalled(number):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    unsent = [number]
    def send_and_write(file, data):
        if unsent:
            os.kill(os.getpid(), unsent.pop())
        return write(file, data)
    archive._ErrorHolder.write = send_and_write
    run()

write = archive._ErrorHolder.write
limited(resource.RLIMIT_FSIZE, 20_000)
signalled(signal.SIGINT)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
limited(resource.RLIMIT_AS, in_use + 2**24, "large.pt2")
signalled(signal.SIGTERM)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_each_failure_is_named_and_leaves_the_old_output(new_process, tmp_path):
    for name, width in (("model", 256), ("large", 4500)):
        program = torch.export.export(nn.Linear(width, width), (torch.ones(1, width),))
        torch.export.save(program, tmp_path / f"{name}.pt2")
    (tmp_path / "out.pt2").write_bytes(b"old")
    outcome = new_process("-c", SCRIPT)
    assert outcome.out.split("\n") == ["code 2", "code 130", "code 1", ""], outcome.err
    assert outcome.code == -signal.SIGTERM
    disk, interruption, memory = (line for line in outcome.err.splitlines() if not line.endswith("..."))
    assert "File too large" in disk and "Interrupted" in interruption and "out of memory" in memory
    assert sorted(file.name for file in tmp_path.iterdir()) == ["large.pt2", "model.pt2", "out.pt2"]
    assert (tmp_path / "out.pt2").read_bytes() == b"old"
