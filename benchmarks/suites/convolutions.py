"""Convolutional networks with the largest growth that the report offers, against ONNX Runtime."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch.export import ExportedProgram

import exportslim
from benchmarks.artifacts import write_onnx
from benchmarks.cases import architectures, checkpoints
from benchmarks.cases.case import Case
from benchmarks.runtimes import EXECUTORCH, ONNX_RUNTIME
from benchmarks.suites.suite import Cell, Cells, Settings, Suite
from exportslim.benchmarking.timing import interleave, speedup
from exportslim.report import units
from exportslim.runtime import set_threads

_TARGETS, _ONNX = ("xnnpack", "xnnpack-x86"), "ONNX Runtime"


def _with_offered_growth(program: ExportedProgram, target: str) -> exportslim.Lowered:
    lowered = exportslim.lower(program, target)
    assert lowered.report.lowering
    if offers := lowered.report.lowering.growth_offers:
        lowered = exportslim.lower(program, target, max_constant_growth=offers[-1].max_constant_growth)
    exportslim.verify(program, lowered)
    return lowered


def _measure(build: Callable[[], Case], settings: Settings) -> Cells:
    program, threads = build().export(), settings.threads[0]
    inputs, _ = program.example_inputs
    set_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(program, onnx := Path(folder, "model.onnx"))
        runners, sizes = {_ONNX: ONNX_RUNTIME.load(onnx, inputs, threads)}, {}
        for target in _TARGETS:
            _with_offered_growth(program, target).save(pte := Path(folder, f"{target}.pte"))
            runners[target], sizes[target] = EXECUTORCH.load(pte, inputs, threads), pte.stat().st_size
    samples = interleave(runners, settings.rounds)
    cells: dict[str, Cell] = {_ONNX: units.duration(statistics.median(samples[_ONNX]))}
    for target in _TARGETS:
        cells[f"File, `{target}`"] = units.size(sizes[target])
        cells[f"Speedup, `{target}`"] = speedup(samples[_ONNX], samples[target])
    return {"speedup over ONNX Runtime, with the offered growth": cells}


def _checkpoint(name: str) -> Callable[[], Case]:
    return partial(checkpoints.CHECKPOINTS[name], name)


_CASES = {
    "grown_resnet18": partial(architectures.as_if_trained, architectures.resnet18),
    "grown_resnet50": _checkpoint("microsoft/resnet-50"),
    "grown_detr": _checkpoint("facebook/detr-resnet-50"),
}
CONVOLUTIONS = Suite("Convolutions", _CASES, _measure)
