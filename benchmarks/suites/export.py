"""``exportslim export`` beside other exporters: time to export, size, divergence and speed."""

import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cases.language_model import load_llm_kernels
from benchmarks.exporters import EXPORT_LLM, OPTIMUM, by_baseline, by_exportslim
from benchmarks.suites.suite import Cell, Cells, Settings, Suite, on_threads
from exportslim.benchmarking.timing import interleave, speedup
from exportslim.quantization.divergence import kl_divergence
from exportslim.report import units
from exportslim.runtime import get_runtime, set_threads

_OURS = "exportslim"
_PROMPT, _POSITIONS, _TOKENS_TO_JUDGE = 120, (16, 512, 1900), 512

Step = Callable[[Tensor, int], Tensor]  # from tokens and the first one's position to the last one's logits


def _loaded(path: Path) -> Step:
    """Call the file as the stock runner does: with each position, or the first if it takes only one."""
    program = get_runtime().load_program(path)
    takes_each = program.load_method("forward").metadata.input_tensor_meta(1).sizes()[0] > 1

    def step(tokens: Tensor, start: int) -> Tensor:
        positions = torch.arange(start, start + (len(tokens) if takes_each else 1))
        return program.load_method("forward").execute([tokens[None].clone(), positions])[0].flatten()

    return step


def _divergences(checkpoint: str, files: Mapping[str, Path]) -> dict[str, Cell]:
    """The text is Python's licence, which needs no download and which no calibration saw."""
    import transformers

    text = " ".join(Path(os.__file__).with_name("LICENSE.txt").read_text().split()[50:700])
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(checkpoint)(text).input_ids[:_TOKENS_TO_JUDGE]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).requires_grad_(
        False
    )
    want, found = model(tokens[None]).logits[0], dict[str, Cell]()
    for name, step in zip(files, map(_loaded, files.values()), strict=True):
        got = torch.stack([step(token[None], at).clone() for at, token in enumerate(tokens)])
        found[name] = f"{kl_divergence(want, got):.3f}"
    return found


def measure_files(checkpoint: str, files: Mapping[str, Path], settings: Settings) -> Cells:
    load_llm_kernels()
    tables: Cells = {"file size": {name: units.size(path.stat().st_size) for name, path in files.items()}}
    for threads in settings.threads:
        set_threads(threads)
        steps = {name: _loaded(path) for name, path in files.items()}
        for label, count, rounds in (
            ("prefill", _PROMPT, min(settings.rounds, 5)),
            ("decode", 1, settings.rounds),
        ):
            for start in _POSITIONS:
                runners = {
                    name: partial(step, torch.arange(100, 100 + count), start) for name, step in steps.items()
                }
                seconds = interleave(runners, rounds)
                speeds = {name: f"{count / statistics.median(each):.0f}" for name, each in seconds.items()}
                ratios = {
                    f"Speedup over {name}": speedup(seconds[name], seconds[_OURS])
                    for name in steps
                    if name != _OURS
                }
                tables[f"tokens a second, {label} at {start}, {on_threads(threads)}"] = {**speeds, **ratios}
    return tables | {"mean KL divergence": _divergences(checkpoint, files)}


def _measure(checkpoint: str, settings: Settings) -> Cells:
    with tempfile.TemporaryDirectory() as scratch:
        cache = settings.cache or Path(scratch)
        found = {name: by_baseline(name, checkpoint, cache) for name in (EXPORT_LLM, OPTIMUM)}
        found[_OURS] = by_exportslim(checkpoint, Path(scratch, "app"))
        times: dict[str, Cell] = {name: units.duration(each.seconds) for name, each in found.items()}
        files = {name: each.pte for name, each in found.items()}
        return {"CPU time to export": times} | measure_files(checkpoint, files, settings)


EXPORT = Suite("Export", {"smollm2_in_4_bits": "HuggingFaceTB/SmolLM2-135M-Instruct"}, _measure)
