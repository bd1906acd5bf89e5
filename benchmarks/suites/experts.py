"""A mixture of 16 experts in each form, against the two experts that a token needs."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

import exportslim
from benchmarks.cases import mixtures
from benchmarks.cases.case import Case
from benchmarks.suites.suite import Cell, Cells, Settings, Suite
from exportslim.benchmarking.timing import interleave, speedup
from exportslim.report import units
from exportslim.runtime import LoadedMethod, set_threads

_SIZES = {"experts": 16, "width": 512, "hidden": 1024}
_TOKENS = (1, 64)


def _runner(form: Callable[..., object], tokens: int) -> Callable[[], object]:
    inputs = (torch.randn(tokens, _SIZES["width"]),)
    program = Case(mixtures.Mixture(form, **_SIZES), inputs).export()
    lowered = exportslim.lower(program)
    exportslim.verify(program, lowered)
    return partial(LoadedMethod(lowered.buffer), *inputs)


def _measure(form: Callable[..., object], settings: Settings) -> Cells:
    set_threads(settings.threads[0])
    cells: dict[str, Cell] = {}
    for tokens in _TOKENS:
        runners = {"routed": _runner(form, tokens), "two": _runner(mixtures.the_first_two, tokens)}
        samples = interleave(runners, settings.rounds)
        cells[f"Latency at {tokens}"] = units.duration(statistics.median(samples["routed"]))
        cells[f"Over two experts at {tokens}"] = speedup(samples["routed"], samples["two"])
    return {"time by the number of tokens": cells}


_FORMS = (mixtures.grouped, mixtures.gathered_by_einsum, mixtures.looped_by_one_hot)
EXPERTS = Suite("Mixtures of experts", {form.__name__: form for form in _FORMS}, _measure)
