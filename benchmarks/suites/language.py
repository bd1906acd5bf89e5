"""Tokens a second of a cached decoder, by position, beside stock lowering and the recipe."""

import math
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.export import ExportedProgram

import exportslim
from benchmarks.artifacts import cached, fingerprint, write_pte
from benchmarks.cases.language_model import (
    LONGEST_CHUNK,
    SMOLLM2_135M,
    LanguageModel,
    RecipeAttention,
    Sizes,
    call,
    load_llm_kernels,
)
from benchmarks.processes import in_child, measured
from benchmarks.suites.suite import Cell, Cells, Settings, Suite, on_threads
from exportslim.benchmarking.timing import interleave
from exportslim.lowering.stock import lower_stock
from exportslim.report import units
from exportslim.runtime import get_runtime, set_threads

_FOUR_BITS = "exportslim, 4 bits"


def _calls(sizes: Sizes) -> dict[str, tuple[int, int]]:
    """Return the first position and the number of tokens of each call that is timed."""
    late = sizes.context - LONGEST_CHUNK
    prefill = {f"prefill at {start}": (start, LONGEST_CHUNK) for start in (0, late)}
    return prefill | {f"decode at {start}": (start, 1) for start in (16, sizes.context // 4, late)}


def _ours(program: ExportedProgram) -> bytes:
    return exportslim.lower(program).buffer


def _ours_in_four_bits(program: ExportedProgram) -> bytes:
    calls = [call(start, 32) for start in range(0, 128, 32)]
    return _ours(exportslim.quantize(program, inputs=calls, scheme="int4", max_error=math.inf).program)


def write_files(sizes: Sizes, kept: Path, fresh: Path) -> dict[str, Path]:
    """Return a ``.pte`` for each contender. Those in ``kept`` may be from an earlier run."""
    plain, recipe = LanguageModel(sizes).export(), LanguageModel(sizes, RecipeAttention).export()
    ways: dict[str, tuple[Path, Callable[[ExportedProgram], bytes], ExportedProgram]] = {
        "stock": (kept / f"stock-{fingerprint(plain)}.pte", lower_stock, plain),
        "the recipe": (kept / f"recipe-{fingerprint(recipe)}.pte", lower_stock, recipe),
        "exportslim": (fresh / "float.pte", _ours, plain),
        _FOUR_BITS: (fresh / "int4.pte", _ours_in_four_bits, plain),
    }
    return {
        name: cached(path, partial(write_pte, lower, program)).path
        for name, (path, lower, program) in ways.items()
    }


def _loaded(path: Path) -> Callable[[tuple], list[torch.Tensor]]:
    program = get_runtime().load_program(path)
    return lambda inputs: program.load_method("forward").execute(inputs)


def _peak_bytes(path: Path, sizes: Sizes) -> int:
    def run() -> None:
        method = _loaded(path)
        for start in range(0, sizes.context, sizes.context - LONGEST_CHUNK):
            method(call(start, LONGEST_CHUNK))

    set_threads(1)
    return measured(run)[1].bytes_added


def _speeds(
    files: Mapping[str, Path], sizes: Sizes, threads: int, rounds: int
) -> dict[str, dict[str, float]]:
    set_threads(threads)
    methods = {name: _loaded(path) for name, path in files.items()}
    first = {name: method(call(0, 8))[0] for name, method in methods.items() if name != _FOUR_BITS}
    for logits in first.values():
        torch.testing.assert_close(logits, first["stock"], atol=1e-3, rtol=1e-3)
    speeds = {}
    for label, (start, count) in _calls(sizes).items():
        runners = {name: partial(method, call(start, count)) for name, method in methods.items()}
        samples = interleave(runners, rounds if count == 1 else min(rounds, 3))
        speeds[label] = {name: count / statistics.median(seconds) for name, seconds in samples.items()}
    return speeds


def measure_files(sizes: Sizes, files: Mapping[str, Path], settings: Settings) -> Cells:
    peaks = {name: in_child(partial(_peak_bytes, path, sizes)) for name, path in files.items()}
    tables: dict[str, dict[str, Cell]] = {}
    for threads in settings.threads:
        speeds = in_child(partial(_speeds, files, sizes, threads, settings.rounds))
        for label in _calls(sizes):
            title = f"tokens a second, {label}, {on_threads(threads)}"
            tables[title] = {name: f"{speed:.1f}" for name, speed in speeds[label].items()}
    tables["file size"] = {name: units.size(path.stat().st_size) for name, path in files.items()}
    tables["peak memory"] = {name: units.size(peak) for name, peak in peaks.items()}
    return tables


def _measure(sizes: Sizes, settings: Settings) -> Cells:
    load_llm_kernels()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        return measure_files(sizes, write_files(sizes, settings.cache or folder, folder), settings)


_CASES = {
    "smollm2_4_layers": replace(SMOLLM2_135M, layers=4, vocabulary=8192),
    "smollm2_30_layers": SMOLLM2_135M,
}
LANGUAGE = Suite("Language models", _CASES, _measure)
