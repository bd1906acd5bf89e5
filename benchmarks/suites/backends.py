"""Backends that this machine cannot run: what is in their files, beside stock's. Nothing is timed."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import exportslim
from benchmarks.cases.architectures import ARCHITECTURES, as_if_trained
from benchmarks.cases.case import Case
from benchmarks.cases.microcontroller import MICROCONTROLLER
from benchmarks.files import Contents, contents_of
from benchmarks.processes import ChildFailed, in_child
from benchmarks.suites.suite import FAILS, Cell, Cells, Settings, Suite, failures
from exportslim import cli
from exportslim.lowering.stock import lower_stock
from exportslim.report import units

_COLUMNS: dict[str, Callable[[Contents], str]] = {
    "Delegate calls": lambda x: str(x.delegate_calls),
    "Kernel calls": lambda x: str(x.kernel_calls),
    "Bytes across boundaries": lambda x: units.size(x.boundary_bytes),
    "Planned memory": lambda x: units.size(x.planned_bytes),
    "File": lambda x: units.size(x.file_bytes),
}
_CORTEX_M = "cortex-m55"


def _compared(title: str, stock: Callable[[], bytes], ours: Callable[[], bytes]) -> Cells:
    """Stock's flow may fail, and then its reason is in the tables."""
    mine, theirs, reasons = in_child(lambda: contents_of(ours())), None, {}
    try:
        theirs = in_child(lambda: contents_of(stock()))
    except ChildFailed as failure:
        reasons[f"stock, {title}"] = str(failure)
    cells: dict[str, Cell] = {
        heading: f"{read(theirs) if theirs else FAILS} / {read(mine)}" for heading, read in _COLUMNS.items()
    }
    return {f"{title}, stock / exportslim": cells, **failures(reasons)}


def _on_a_phone(target: str, build: Callable[[], Case], _: Settings) -> Cells:
    program = as_if_trained(build).export()

    def ours() -> bytes:
        lowered = exportslim.lower(program, target)
        exportslim.verify(program, lowered)
        return lowered.buffer

    return _compared(target, partial(lower_stock, program, target), ours)


def _by_the_command(case: Case) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "model.pt2"), Path(folder, "model.pte")
        torch.export.save(case.export(), source)
        options = ["--target", _CORTEX_M, "--quantize", "static_int8", "--max-error", "1"]
        with contextlib.redirect_stdout(io.StringIO()):
            status = cli.main(["optimize", str(source), "-o", str(output), *options])
        if status:
            raise ChildFailed(f"The command ended with status {status}.")
        return output.read_bytes()


def _on_cortex_m(build: Callable[[], Case], _: Settings) -> Cells:
    from benchmarks.cortex_m import stock_file

    case = as_if_trained(build)
    formats = {"contiguous inputs": case}
    if has_images := all(x.dim() == 4 for x in case.inputs):
        inputs = tuple(x.contiguous(memory_format=torch.channels_last) for x in case.inputs)
        formats["channels-last inputs"] = replace(case, inputs=inputs)
    cells: Cells = {}
    for title, each in formats.items():
        stock = partial(stock_file, each.export(), converts_layouts=has_images and each is case)
        cells |= _compared(title, stock, partial(_by_the_command, each))
    return cells


def _named(prefix: str, cases: Mapping[str, Callable[[], Case]]) -> dict[str, Callable[[], Case]]:
    return {f"{prefix}:{name}": build for name, build in cases.items()}


COREML = Suite("Core ML", _named("coreml", ARCHITECTURES), partial(_on_a_phone, "coreml"))
VULKAN = Suite("Vulkan", _named("vulkan", ARCHITECTURES), partial(_on_a_phone, "vulkan"))
CORTEX_M = Suite("Cortex-M55", _named("cortex-m", MICROCONTROLLER), _on_cortex_m)
