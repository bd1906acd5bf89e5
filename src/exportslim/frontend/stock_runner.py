"""A sample of text from an exported folder, by ExecuTorch's own runner."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from exportslim.errors import ExportslimError, summary_of
from exportslim.frontend.folder import MODEL
from exportslim.frontend.tokenizer import FILE, as_a_question, with_its_start
from exportslim.runtime import get_runtime

_QUESTION, _OPENING, _TOKENS = "Why is the sky blue?", "The sky is blue because", 48
_STANDARD_OUTPUT = 1


@dataclass(frozen=True)
class Sample:
    """``tokens_per_second`` is that of decoding, or None if the text was too short to tell."""

    prompt: str
    text: str
    tokens_per_second: float | None


def sample(folder: Path) -> Sample:
    """Return the likeliest answer to a question, or without a chat template, the rest of a sentence."""
    if not (folder / FILE).exists():
        raise ExportslimError(f"There is no sample, since the runner needs a {FILE}.")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    question = as_a_question(tokenizer, _QUESTION)
    shown, prompt = _QUESTION if question else _OPENING, with_its_start(tokenizer, question or _OPENING)
    (context,) = get_runtime().load_program(folder / MODEL).load_method("get_max_context_len").execute([])
    if (room := context - len(tokenizer(prompt).input_ids) - 1) < 1:
        raise ExportslimError(f"The context of {context} tokens has no room for a sample.")
    pieces: list[str] = []
    speeds: list[float] = []

    def note_speed(stats: Any) -> None:
        if stats.num_generated_tokens and (elapsed := stats.inference_end_ms - stats.prompt_eval_end_ms):
            speeds.append(1000 * stats.num_generated_tokens / elapsed)

    try:
        from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

        config = GenerationConfig(max_new_tokens=min(_TOKENS, room), temperature=0.0, echo=False)
        with _without_native_output():
            runner = TextLLMRunner(str(folder / MODEL), str(folder / FILE))
            runner.generate(prompt, config, pieces.append, note_speed)
    except ValueError:
        pieces.append("...")  # A token is part of a character, which the runner's Python binding cannot pass.
    except (ImportError, RuntimeError) as error:
        raise ExportslimError(f"ExecuTorch's text runner gave no sample. {summary_of(error)}.") from error
    return Sample(shown, "".join(pieces).removesuffix(tokenizer.eos_token or ""), next(iter(speeds), None))


@contextlib.contextmanager
def _without_native_output() -> Iterator[None]:
    """The runner prints its text and statistics from C++, so the descriptor is redirected."""
    sys.stdout.flush()
    with open(os.dup(_STANDARD_OUTPUT), "w") as real, open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), _STANDARD_OUTPUT)
        try:
            yield
        finally:
            if os.name == "posix":
                ctypes.CDLL(None).fflush(None)
            os.dup2(real.fileno(), _STANDARD_OUTPUT)
