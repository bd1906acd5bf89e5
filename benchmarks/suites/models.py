"""Whole models: exportslim against stock lowering, ExecuTorch's own passes, ONNX Runtime and OpenVINO.

A model is exported once, and lowered once each way, for all the tables. Each lowering and each reading
of memory has a forked process to itself. The timing comes last, since it starts threads.
"""

import contextlib
import importlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch.export import ExportedProgram

import exportslim
from benchmarks import upstream
from benchmarks.artifacts import Artifact, cached, fingerprint, write_onnx, write_pte
from benchmarks.cases import architectures, checkpoints
from benchmarks.cases.case import Case
from benchmarks.processes import ChildFailed, Usage, in_child, measured
from benchmarks.processors import instructions
from benchmarks.runtimes import EXECUTORCH, ONNX_RUNTIME, OPENVINO
from benchmarks.suites.suite import FAILS, Cell, Cells, Settings, Suite, failures, on_threads
from exportslim.benchmarking.comparison import OURS, STOCK, Comparison, Entry
from exportslim.lowering.executorch.profiling import planned_bytes_of, profile
from exportslim.lowering.stock import lower_stock
from exportslim.report import units
from exportslim.runtime import set_threads

_PASSES, _ONNX, _OPENVINO = "ExecuTorch's passes", "ONNX Runtime", "OpenVINO"
OPTIONAL_BASELINES = {"passes": _PASSES, "onnxruntime": _ONNX, "openvino": _OPENVINO}
_COUNTED_TARGETS = ("xnnpack", "xnnpack-arm64")

_RUNTIMES = {
    STOCK: EXECUTORCH,
    _PASSES: EXECUTORCH,
    _ONNX: ONNX_RUNTIME,
    _OPENVINO: OPENVINO,
    OURS: EXECUTORCH,
}
# The name of each baseline's file, and what writes it.
_FILES = {
    STOCK: ("stock.pte", partial(write_pte, lower_stock)),
    _PASSES: ("passes.pte", partial(write_pte, upstream.lower_with_upstream_passes)),
    _ONNX: ("model.onnx", write_onnx),
    _OPENVINO: ("model.onnx", write_onnx),
}


class _Benchmark:
    """One model's files and figures. A baseline that fails is in ``failures``, and in nothing else."""

    def __init__(self, program: ExportedProgram, settings: Settings, scratch: Path):
        self.program, self.settings = program, settings
        self.inputs, _ = program.example_inputs
        self.names = [name for name in _RUNTIMES if name not in settings.without]
        self.files: dict[str, Artifact] = {}
        self.peaks: dict[str, int] = {}
        self.failures: dict[str, str] = {}

        folder = (settings.cache or scratch) / fingerprint(program)
        ours = scratch / "exportslim.pte"
        usage, self.largest_error = in_child(partial(self._write_ours, ours))
        self._add(OURS, Artifact(ours, usage))
        for name in filter(_FILES.__contains__, self.names):
            file_name, write = _FILES[name]
            with self._recording_failure(name):
                self._add(name, cached(folder / file_name, partial(write, program)))

    def _write_ours(self, path: Path) -> tuple[Usage, float]:
        lowered, usage = measured(self._lowered)
        lowered.save(path)
        set_threads(1)
        return usage, exportslim.verify(self.program, lowered).largest_error

    def _lowered(self, target: str = "xnnpack") -> exportslim.Lowered:
        return exportslim.lower(self.program, target, max_constant_growth=self.settings.max_constant_growth)

    def _add(self, name: str, file: Artifact) -> None:
        self.peaks[name] = in_child(partial(self._peak_of_running, name, file.path))
        self.files[name] = file

    def _peak_of_running(self, name: str, path: Path) -> int:
        runtime = _RUNTIMES[name]
        importlib.import_module(runtime.module)
        set_threads(1)
        _, usage = measured(lambda: runtime.load(path, self.inputs, 1)())
        return usage.bytes_added

    @contextlib.contextmanager
    def _recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except ChildFailed as failure:
            self.failures[name] = str(failure)

    def speedups(self, threads: int) -> dict[str, Cell]:
        comparison = Comparison(self.program, threads)
        for name, file in self.files.items():
            comparison.entries[name] = Entry(_RUNTIMES[name].load(file.path, self.inputs, threads))
        comparison.measure(self.settings.rounds)
        stock = comparison.entries.get(STOCK)
        return {
            "Stock latency": units.duration(stock.latency.median) if stock else FAILS,
            **{name: comparison.speedup(name) or FAILS for name in self.names if name != STOCK},
        }

    def instructions(self, cpu: str) -> dict[str, Cell]:
        """Count stock's file, the default one, and the one for Arm."""
        if STOCK not in self.files:
            return dict.fromkeys(["Stock", *_COUNTED_TARGETS], FAILS)
        stock = instructions(self.files[STOCK].path.read_bytes(), self.inputs, cpu)
        files = (
            self.files[OURS].path.read_bytes(),
            in_child(lambda: self._lowered(_COUNTED_TARGETS[1]).buffer),
        )
        ratios = [stock / instructions(pte, self.inputs, cpu) for pte in files]
        return {"Stock": f"{stock / 1e6:,.0f} million", **dict(zip(_COUNTED_TARGETS, ratios, strict=True))}

    def checks(self) -> dict[str, Cell]:
        set_threads(1)
        share = profile(self.files[OURS].path.read_bytes(), list(self.inputs)).share_outside_delegates
        return {"Time outside delegates": f"{share:.1%}", "Largest error": f"{self.largest_error:.0e}"}

    def lowering(self) -> dict[str, Cell]:
        optimizing = in_child(lambda: measured(lambda: exportslim.optimize(self.program, "xnnpack"))[1])
        stock, ours = self.files.get(STOCK), self.files[OURS]
        return {
            **self._columns("Time", lambda file: units.duration(file.usage.seconds), [STOCK, OURS]),
            "Times faster": stock.usage.seconds / ours.usage.seconds if stock else FAILS,
            "`optimize` alone": units.duration(optimizing.seconds),
            **self._columns("Peak memory", lambda file: units.size(file.usage.bytes_added), [STOCK, OURS]),
        }

    def peak_memory(self) -> dict[str, Cell]:
        return {name: units.size(self.peaks[name]) if name in self.peaks else FAILS for name in self.names}

    def sizes(self) -> dict[str, Cell]:
        ptes = [name for name in self.names if _RUNTIMES[name] is EXECUTORCH]
        return {
            **self._columns(
                "Planned", lambda file: units.size(planned_bytes_of(file.path.read_bytes())), ptes
            ),
            **self._columns("File", lambda file: units.size(file.path.stat().st_size), ptes),
        }

    def _columns(self, what: str, read: Callable[[Artifact], str], names: list[str]) -> dict[str, Cell]:
        return {f"{what}, {name}": read(self.files[name]) if name in self.files else FAILS for name in names}


def measure_model(build: Callable[[], Case], settings: Settings) -> Cells:
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = _Benchmark(build().export(), settings, Path(scratch))
        lowering = benchmark.lowering()
        counts = {cpu: benchmark.instructions(cpu) for cpu in settings.cpus}
        speedups = {threads: benchmark.speedups(threads) for threads in settings.threads}
        speedups[settings.threads[0]] |= benchmark.checks()
        return {
            **{f"speedup over stock, {on_threads(threads)}": cells for threads, cells in speedups.items()},
            **{f"stock's instructions over ours, {cpu}": cells for cpu, cells in counts.items()},
            "lowering": lowering,
            "peak memory at run time": benchmark.peak_memory(),
            "planned memory and file size": benchmark.sizes(),
            **failures(benchmark.failures),
        }


def _architecture(build: Callable[[], Case], settings: Settings) -> Cells:
    return measure_model(partial(architectures.as_if_trained, build), settings)


ARCHITECTURES = Suite("Architectures", architectures.ARCHITECTURES, _architecture)
FULL_DEPTH = Suite("Full depth", architectures.FULL_DEPTH, _architecture)
CHECKPOINTS = Suite(
    "Checkpoints",
    {name.partition("/")[2]: partial(load, name) for name, load in checkpoints.CHECKPOINTS.items()},
    measure_model,
)
