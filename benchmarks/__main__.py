"""Runs the chosen cases. Markdown goes to standard output, and progress to standard error."""

import argparse
import fnmatch
import importlib.metadata
import multiprocessing
import os
import platform
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.suites import cost, flow, memory, models, npu, rewrites, scale
from benchmarks.suites.suite import Cells, Settings, Suite, failures
from exportslim.cli.arguments import positive
from exportslim.cli.screen import Screen, open_screen
from exportslim.errors import ExportslimError

_SUITES = {
    "architectures": models.ARCHITECTURES,
    "full-depth": models.FULL_DEPTH,
    "checkpoints": models.CHECKPOINTS,
    "rewrites": rewrites.REWRITES,
    "flow": flow.FLOW,
    "npu": npu.NPU,
    "cost": cost.COST,
    "scale": scale.SCALE,
    "memory": memory.MEMORY,
}


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if unknown := [p for p in options.names if not any(_chosen(suite, [p]) for suite in _SUITES)]:
        parser.error(f"no suite or case is called {', '.join(unknown)}. See --help for their names")
    second = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    settings, sound = Settings(options.threads, options.rounds, lambda work: second.submit(work).result), True
    print(f"{_conditions(settings)}\n")
    with open_screen(options.verbose) as screen, second:
        for key, suite in _SUITES.items():
            sound &= _run(suite, _chosen(key, options.names or [key]), settings, screen)
    return 0 if sound else 1


def _run(suite: Suite, names: list[str], settings: Settings, screen: Screen) -> bool:
    """Whether exportslim managed every case. Ctrl-C or a crash still prints the rows that are done."""
    results: dict[str, Cells] = {}
    sound = True
    try:
        for name in names:
            try:
                results[name] = _measure(suite, name, settings, screen)
            except ExportslimError as error:  # ours, so it belongs in the table
                screen.error(error)
                results[name], sound = failures({"exportslim": " ".join(str(error).split())}), False
    finally:
        for table in suite.tables(results):
            print(table.markdown(), flush=True)
    return sound


def _conditions(settings: Settings) -> str:
    packages = ("executorch", "torch", "onnxruntime", "transformers")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return (
        f"Processor: {processor} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores. "
        f"Threads: {settings.threads}. Rounds: {settings.rounds}.\nVersions: {versions}."
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{key}: {' '.join(suite.cases)}" for key, suite in _SUITES.items()),
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="suites or cases, with wildcards (default: all)"
    )
    parser.add_argument("--threads", type=positive, default=1, help="of both runtimes (default: 1)")
    parser.add_argument("--rounds", type=positive, default=21, help="of timing (default: 21)")
    parser.add_argument("-v", "--verbose", action="store_true", help="show libraries' logs")
    return parser


def _chosen(suite: str, patterns: list[str]) -> list[str]:
    cases = _SUITES[suite].cases
    return [name for name in cases if suite in patterns or any(fnmatch.fnmatch(name, p) for p in patterns)]


def _measure(suite: Suite, name: str, settings: Settings, screen: Screen) -> Cells:
    start = time.perf_counter()
    with screen.step(name):
        torch.manual_seed(0)
        cells = suite.measure(suite.cases[name], settings)
    headline = suite.tables({name: cells})[0]
    pairs = "; ".join(map(": ".join, zip(headline.headings, headline.rows[0], strict=True)))
    screen.remark(f"{pairs} [{time.perf_counter() - start:.0f} s]")
    return cells


if __name__ == "__main__":
    sys.exit(main())
