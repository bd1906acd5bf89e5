"""Text encoders on 128 positions, by the number of real tokens, against stock lowering."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor, nn

import exportslim
from benchmarks.cases.case import Case, classifier, prompt
from benchmarks.suites.suite import Cells, Settings, Suite
from exportslim.benchmarking.timing import interleave, speedup
from exportslim.lowering.stock import lower_stock
from exportslim.report import units
from exportslim.runtime import LoadedMethod, set_threads

_REAL_TOKENS = (12, 24, 64, 128)


class _MaskedMean(nn.Module):
    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask[..., None].float()
        return (self.model(tokens, mask).last_hidden_state * weights).sum(1) / weights.sum(1).clamp(min=1)


def _embedder(name: str) -> nn.Module:
    return _MaskedMean(transformers.AutoModel.from_pretrained(name, dtype=torch.float32))


def _classifier(name: str) -> nn.Module:
    return classifier(
        transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    )


def _measure(build: Callable[[], nn.Module], settings: Settings) -> Cells:
    (tokens,) = prompt()
    calls = {count: (tokens, (torch.arange(tokens.shape[1]) < count).long()[None]) for count in _REAL_TOKENS}
    program = Case(build(), calls[_REAL_TOKENS[-1]]).export()
    lowered = exportslim.lower(program)
    exportslim.verify(program, lowered, list(calls.values()))
    set_threads(settings.threads[0])
    stock, ours = LoadedMethod(lower_stock(program)), LoadedMethod(lowered.buffer)
    runners = {f"{count} tokens": partial(ours, *call) for count, call in calls.items()}
    samples = interleave({"stock": partial(stock, *calls[_REAL_TOKENS[-1]]), **runners}, settings.rounds)
    speedups = {name: speedup(samples["stock"], samples[name]) for name in runners}
    latency = units.duration(statistics.median(samples["stock"]))
    return {"speedup over stock lowering": {"Stock latency": latency, **speedups}}


_CASES = {
    "padded_minilm": partial(_embedder, "sentence-transformers/all-MiniLM-L6-v2"),
    "padded_distilbert": partial(_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
}
PADDING = Suite("Padded inputs", _CASES, _measure)
