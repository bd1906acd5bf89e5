"""Run a ``.pte`` as an app does, on an emulated processor, and count the instructions that it executes.

    with phone.load(pte, "cortex-a76") as program:
        outputs, instructions = program.call("forward", x)

The first use runs ``setup.sh``, which takes about a minute.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from exportslim.runtime import LoadedMethod
from tests.phone.values import encoded_call, read_values, read_word

# The Arm processors, each with QEMU's model and the part number by which XNNPACK chooses its kernels.
CPUS = {
    "cortex-a53": ("cortex-a53", 0xD03),  # has NEON alone
    "cortex-a76": ("cortex-a76", 0xD0B),  # adds int8 dot products and float16 arithmetic
    "cortex-x2": ("max,sve=off,sme=off,pauth=off", 0xD48),  # adds int8 matrix products and bfloat16
    "sme": ("max,pauth=off", 0xD48),  # adds SME2, whose instructions do too much to compare their counts
}
# The x86 processors, each with the command that emulates it. Haswell has AVX2 and no AVX-512.
X86_CPUS = {"native": [], "haswell": ["qemu-x86_64", "-cpu", "Haswell"]}


class Result(NamedTuple):
    outputs: list
    instructions: int | None  # counted on Arm alone; a method's first call does more work than later ones


def load(pte, cpu="cortex-a76", shares_arenas=False, from_memory=False):
    """Start a process that holds the file in ExecuTorch's ``Module``.

    ``cpu`` is in ``CPUS`` or ``X86_CPUS``. The file is mapped, unless ``from_memory`` asks for one buffer.
    """
    return Program(pte, cpu, [str(int(shares_arenas)), str(int(from_memory))])


def outputs_on(cpus, pte, inputs):
    """Return the outputs of one call by processor. With no processors, the call runs in this process."""
    if not cpus:
        return {"host": LoadedMethod(pte)(*inputs)}
    with contextlib.ExitStack() as programs:
        return {cpu: programs.enter_context(load(pte, cpu))(inputs) for cpu in cpus}


@functools.cache
def built():
    """Return the folder that holds the runners and the emulator, after building what is missing."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "exportslim", "phone")
    setup = Path(__file__).with_name("setup.sh")
    subprocess.run(["bash", setup, cache, sys.executable], check=True, stdout=subprocess.DEVNULL)
    return cache


class Program(contextlib.ExitStack):
    """A loaded file, which keeps its state between calls. Closing it ends its process."""

    def __init__(self, pte, cpu, options):
        super().__init__()
        cache, self._is_counted = built(), cpu in CPUS
        self._folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "model.pte").write_bytes(pte)
        runner = _on_arm(cache, folder, cpu) if cpu in CPUS else [*X86_CPUS[cpu], cache / "x86_64/runner"]
        self._process = subprocess.Popen(
            [*runner, "model.pte", *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.enter_context((folder / "log").open("wb")),
            cwd=folder,
            # The environment's size moves the stack, and lazy binding would count in the first call.
            env={"PATH": os.defpath, "LD_BIND_NOW": "1"},
        )
        self.enter_context(self._process)
        self.callback(self._process.kill)

    def __call__(self, inputs):
        return self.call("forward", *inputs).outputs

    def call(self, method, *inputs):
        with contextlib.suppress(BrokenPipeError):  # reading then says why the runner ended
            self._process.stdin.write(encoded_call(method, inputs))
            self._process.stdin.flush()
        instructions = read_word(self._read) if self._is_counted else None
        return Result(read_values(self._read), instructions)

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            status = self._process.wait()
            log = (self._folder / "log").read_text(errors="replace")
            raise RuntimeError(f"the runner ended with {status}:\n{log}")
        return data


def _on_arm(cache, root, cpu):
    """Return the emulator's command. It looks for each absolute path in ``root``, and finds one core."""
    model, part = CPUS[cpu]
    identity = {"implementer": "0x41", "architecture": 8, "variant": "0x0", "part": hex(part), "revision": 0}
    lines = ["processor\t: 0", *(f"CPU {name}\t: {value}" for name, value in identity.items())]
    files = {
        "proc/cpuinfo": "\n".join(lines) + "\n\n",
        "sys/devices/system/cpu/possible": "0\n",
        "sys/devices/system/cpu/present": "0\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    qemu = cache / "emulator/bin/qemu-execve-aarch64"
    return [qemu, "-L", root, "-cpu", model, "-plugin", cache / "count.so", cache / "aarch64/runner"]
