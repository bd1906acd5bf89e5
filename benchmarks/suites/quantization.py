"""``quantize`` against ExecuTorch's own quantized flow and ONNX Runtime's, on the same calls.

Each tool gets the same calls to calibrate on, and int8 weights by channel. The error is on other calls.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.export import ExportedProgram

import exportslim
from benchmarks.cases.real_inputs import WORKLOADS, Workload
from benchmarks.processes import ChildFailed, in_child, measured
from benchmarks.runtimes import EXECUTORCH, ONNX_RUNTIME, Runtime
from benchmarks.suites.suite import FAILS, Cell, Cells, Settings, Suite, failures
from exportslim.benchmarking.timing import Spread, interleave, speedup
from exportslim.lowering.stock import lower_stock
from exportslim.report import units
from exportslim.runtime import set_threads

_UNSEEN = 16
_FLOAT, _OURS = "exportslim, float32", "exportslim"

Calls = Sequence[tuple[Tensor, ...]]


def _write_float(program: ExportedProgram, workload: Workload, calls: Calls, path: Path) -> None:
    exportslim.lower(program).save(path)


def _write_ours(program: ExportedProgram, workload: Workload, calls: Calls, path: Path) -> None:
    set_threads(1)
    quantized = exportslim.quantize(program, inputs=list(calls), max_error=workload.max_error)
    exportslim.lower(quantized.program).save(path)


def _write_executorch(program: ExportedProgram, workload: Workload, calls: Calls, path: Path) -> None:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    is_dynamic = not workload.is_convolutional
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    observed = prepare_pt2e(
        program.module(check_guards=False), xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    )
    for call in calls[:1] if is_dynamic else calls:
        observed(*call)
    path.write_bytes(lower_stock(torch.export.export(convert_pt2e(observed), calls[0])))


def _write_onnx_runtime(program: ExportedProgram, workload: Workload, calls: Calls, path: Path) -> None:
    from onnxruntime import quantization

    model = torch.onnx.export(program, verbose=False).model_proto
    del model.graph.value_info[:]  # the quantizer transposes weights, and then trips on their old shapes
    if not workload.is_convolutional:
        quantization.quantize_dynamic(model, path, per_channel=True)
        return
    names = [slot.name for slot in model.graph.input]
    feeds = (dict(zip(names, (x.numpy() for x in call), strict=True)) for call in calls)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(
        model, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


_TOOLS: dict[str, tuple[Callable[..., None], Runtime]] = {
    _FLOAT: (_write_float, EXECUTORCH),
    "ExecuTorch": (_write_executorch, EXECUTORCH),
    "ONNX Runtime": (_write_onnx_runtime, ONNX_RUNTIME),
    _OURS: (_write_ours, EXECUTORCH),
}


@torch.no_grad()
def measure_workload(build: Callable[[], Workload], settings: Settings) -> Cells:
    workload = build()
    program, seen, unseen = workload.export(), workload.calls[:-_UNSEEN], workload.calls[-_UNSEEN:]
    names = [name for name in _TOOLS if name not in settings.without]
    paths, seconds, failed = {}, {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate(names):
            path = Path(scratch, str(index))
            write = partial(_TOOLS[name][0], program, workload, seen, path)
            try:
                seconds[name], paths[name] = in_child(lambda write=write: measured(write)[1].seconds), path
            except ChildFailed as failure:
                if name in (_FLOAT, _OURS):
                    raise
                failed[name] = str(failure)

        set_threads(1)
        want = torch.cat([workload.module(*call).flatten() for call in unseen])
        errors = {name: _error(_TOOLS[name][1], path, unseen, want) for name, path in paths.items()}
        runs = {name: _TOOLS[name][1].load(path, unseen[0], 1) for name, path in paths.items()}
        samples = interleave(runs, settings.rounds)
        sizes = {name: path.stat().st_size for name, path in paths.items()}

    def columns(read: Callable[[str], Cell]) -> dict[str, Cell]:
        return {name: read(name) if name in paths else FAILS for name in names if name != _FLOAT}

    return {
        "speedup over our float32, 1 thread": {
            "Float latency": units.duration(Spread.of(samples[_FLOAT]).median),
            **columns(lambda name: speedup(samples[_FLOAT], samples[name])),
        },
        "error on unseen calls": {
            "Asked": f"{workload.max_error:.1%}",
            **columns(lambda name: f"{errors[name]:.1%}"),
        },
        "file size": {"Float": units.size(sizes[_FLOAT]), **columns(lambda name: units.size(sizes[name]))},
        "time to quantize and lower": columns(lambda name: units.duration(seconds[name])),
        **failures(failed),
    }


def _error(runtime: Runtime, path: Path, calls: Calls, want: Tensor) -> float:
    got = torch.cat([torch.as_tensor(runtime.load(path, call, 1)()[0]).flatten() for call in calls])
    return float((got - want).norm() / want.norm())


QUANTIZATION = Suite("Quantization", WORKLOADS, measure_workload)
