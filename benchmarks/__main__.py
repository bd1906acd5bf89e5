"""Runs the chosen cases. Markdown goes to standard output, and progress to standard error."""

import argparse
import fnmatch
import importlib.metadata
import multiprocessing
import os
import platform
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.processes import in_child
from benchmarks.processors import WITHOUT_AVX512
from benchmarks.suites.catalog import SUITES, measure_case
from benchmarks.suites.models import OPTIONAL_BASELINES
from benchmarks.suites.suite import Cells, Settings, failures
from exportslim.cli.arguments import positive
from exportslim.cli.screen import Screen, open_screen
from exportslim.errors import ExportslimError


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if unknown := [p for p in options.names if not any(_chosen(suite, [p]) for suite in SUITES)]:
        parser.error(f"no suite or case is called {', '.join(unknown)}. See --help for their names")
    multiprocessing.set_forkserver_preload(["benchmarks.preload"])
    if options.avx2:  # The other runtimes would still use AVX-512.
        os.environ[WITHOUT_AVX512] = "1"
        options.without += ["onnxruntime", "openvino"]
    without = [OPTIONAL_BASELINES[key] for key in options.without]
    settings = Settings(
        options.threads or (1, 2),
        options.rounds,
        options.cache,
        without,
        options.cpu,
        options.max_constant_growth,
    )
    sound = True
    print(f"{_conditions(settings)}\n")
    with open_screen(options.verbose) as screen:
        for key in SUITES:
            sound &= _run(key, _chosen(key, options.names or [key]), settings, screen)
    return 0 if sound else 1


def _run(suite: str, names: list[str], settings: Settings, screen: Screen) -> bool:
    """Print a suite's tables, even after Ctrl-C, and return whether exportslim managed every case."""
    results: dict[str, Cells] = {}
    sound = True
    try:
        for name in names:
            try:
                results[name] = _measure(suite, name, settings, screen)
            except ExportslimError as error:  # ours, so it belongs in the table
                screen.error(str(error), error)
                results[name], sound = failures({"exportslim": " ".join(str(error).split())}), False
    finally:
        for table in SUITES[suite].tables(results):
            print(table.markdown(), flush=True)
    return sound


def _conditions(settings: Settings) -> str:
    packages = ("executorch", "torch", "onnxruntime", "openvino", "transformers")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    kernels = "AVX2 alone" if os.environ.get(WITHOUT_AVX512) else torch.backends.cpu.get_cpu_capability()
    return (
        f"Processor: {processor} ({kernels}), {os.cpu_count()} cores. "
        f"Rounds: {settings.rounds}.\nVersions: {versions}."
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{key}: {' '.join(suite.cases)}" for key, suite in SUITES.items()),
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="suites or cases, with wildcards (default: all)"
    )
    parser.add_argument(
        "--threads",
        type=positive,
        action="append",
        help="of every runtime; may be repeated (default: 1 and 2)",
    )
    parser.add_argument(
        "--cache", type=Path, metavar="FOLDER", help="keep the baselines' files and figures here"
    )
    parser.add_argument(
        "--without",
        choices=OPTIONAL_BASELINES,
        action="append",
        default=[],
        help="leave a baseline out; may be repeated",
    )
    parser.add_argument(
        "--cpu",
        choices=("cortex-a53", "cortex-a76", "cortex-x2"),
        action="append",
        default=[],
        help="also count the models' instructions on this emulated processor; may be repeated",
    )
    parser.add_argument("--avx2", action="store_true", help="hide AVX-512 from XNNPACK")
    parser.add_argument("--max-constant-growth", type=int, metavar="BYTES", help="for lowering the models")
    parser.add_argument("--rounds", type=positive, default=21, help="of timing (default: 21)")
    parser.add_argument("-v", "--verbose", action="store_true", help="show libraries' logs")
    return parser


def _chosen(suite: str, patterns: list[str]) -> list[str]:
    cases = SUITES[suite].cases
    return [name for name in cases if suite in patterns or any(fnmatch.fnmatch(name, p) for p in patterns)]


def _measure(suite: str, name: str, settings: Settings, screen: Screen) -> Cells:
    start = time.perf_counter()
    with screen.step(name):
        cells = in_child(partial(measure_case, suite, name, settings), "forkserver")
    headline = SUITES[suite].tables({name: cells})[0]
    pairs = "; ".join(map(": ".join, zip(headline.headings, headline.rows[0], strict=True)))
    screen.remark(f"{pairs} [{time.perf_counter() - start:.0f} s]")
    return cells


if __name__ == "__main__":
    sys.exit(main())
