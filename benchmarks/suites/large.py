"""From a chat model in bfloat16 to a verified file in 4 bits: the time and the memory of each step."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor
from torch.export import Dim, ExportedProgram
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import exportslim
from benchmarks.processes import measured_anonymous
from benchmarks.suites.suite import Cell, Cells, Settings, Suite
from exportslim.report import units
from exportslim.runtime import get_runtime, set_threads

T = TypeVar("T")

_CONTEXT, _CHUNK, _ANSWER = 1024, 128, 24
_QUESTION = "What is the capital of France?"


def _exported(name: str) -> ExportedProgram:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(
        model.requires_grad_(False), batch_size=1, max_cache_len=_CONTEXT
    )
    count = Dim("count", min=1, max=_CHUNK)
    shapes = {"input_ids": {1: count}, "cache_position": {0: count}}
    return torch.export.export(cached, (), _call([1, 2, 3, 4], 0), dynamic_shapes=shapes)


def _call(tokens: list[int], start: int) -> dict[str, Tensor]:
    return {"input_ids": torch.tensor([tokens]), "cache_position": torch.arange(len(tokens)) + start}


def _asking(tokenizer: Any, text: str) -> list[int]:
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def _quantized(program: ExportedProgram, tokenizer: Any) -> exportslim.Quantized[ExportedProgram]:
    """Calibrate on one context of Python's help."""
    tokens = _asking(tokenizer, " ".join(topics["execmodel"].split()))[:_CONTEXT]
    calls = [_call(tokens[start : start + _CHUNK], start) for start in range(0, len(tokens), _CHUNK)]
    return exportslim.quantize(
        program, inputs=calls, scheme="int4", metric="kl_divergence", spare=0.25, max_error=math.inf
    )


def _answer(path: Path, tokenizer: Any) -> str:
    program, prompt = get_runtime().load_program(path), _asking(tokenizer, _QUESTION)
    tokens, done = list(prompt), 0
    while tokens[-1] != tokenizer.eos_token_id and len(tokens) < len(prompt) + _ANSWER:
        (logits,) = program.load_method("forward").execute(list(_call(tokens[done:], done).values()))
        done = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return " ".join(tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True).split())


def _measure(name: str, _: Settings) -> Cells:
    set_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    seconds: dict[str, float] = {}
    peaks: dict[str, float] = {}

    def step(title: str, work: Callable[[], T]) -> T:
        result, seconds[title], peaks[title] = measured_anonymous(work)
        return result

    program = step("Load and export", lambda: _exported(name))
    quantized = step("`quantize`", lambda: _quantized(program, tokenizer))
    lowered = step("`lower`", lambda: exportslim.lower(quantized.program))
    step("`verify`", lambda: exportslim.verify(quantized.program, lowered))
    with tempfile.TemporaryDirectory() as folder:
        lowered.save(path := Path(folder, "model.pte"))
        answer = _answer(path, tokenizer)
    facts = quantized.report.quantization
    assert facts
    result: dict[str, Cell] = {
        "Weights": units.size(facts.float_bytes),
        "File": units.size(len(lowered.pte)),
        "KL divergence": f"{facts.held_out_error:.2g}",
        _QUESTION: answer,
    }
    times = {**seconds, "All": sum(seconds.values())}
    return {
        "CPU time": {title: units.duration(each) for title, each in times.items()},
        "peak memory": {title: units.size(each) for title, each in peaks.items()},
        "result": result,
    }


_CASES = {f"int4_{size}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
LARGE = Suite("Large models", _CASES, _measure)
