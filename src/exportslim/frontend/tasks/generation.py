"""Text generation: one ``forward`` that takes a prompt in chunks, and then each new token."""

import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim, ExportedProgram

from exportslim.errors import ExportWarning, InputError, LoweringError, VerificationError, summary_of
from exportslim.frontend.cache import CacheBuffers, static_cache
from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.comparison import Pair, Runner, agrees
from exportslim.frontend.request import Request
from exportslim.frontend.samples import DOCUMENTS, Medium, spread
from exportslim.frontend.tasks.task import Head, Task, positions_of, token_metadata
from exportslim.frontend.tasks.writing import cache_keyword, written_by
from exportslim.frontend.tokenizer import adapt_to_runner, fault_in_runner
from exportslim.frontend.tracing import trace, tracing, with_last_row
from exportslim.graph.nodes import name_of
from exportslim.quantization.divergence import kl_divergence
from exportslim.report.export_facts import LanguageQuality
from exportslim.verification.execution import Programs

_CONTEXT, _CHUNK = 2048, 128
_TEXTS, _HELD_OUT_TEXTS, _TOKENS_A_TEXT = 10, 2, 128
_MOST_CALLS = 512  # of calibration, which bounds its time when a call takes one token
_STEPS = 4
_CHUNKED_SLACK = 4  # Sums in another order round some activations to the next level.


class Decoder(torch.nn.Module):
    """The model on its cache, with the logits of every token.

    Args:
        is_explicit: Whether to pass positions and a mask, for a model that cannot derive them from a tensor.
    """

    def __init__(self, model: Any, context: int, is_explicit: bool):
        super().__init__()
        self.model, self._context, self._is_explicit = model, context, is_explicit
        self._logits(
            torch.zeros(1, 1, dtype=torch.long), torch.arange(1), cache := static_cache(model.config, context)
        )
        self.cache = CacheBuffers(cache)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        logits = self._logits(input_ids, cache_position, cache := self.cache.open(cache_position[0]))
        self.cache.close(cache)
        return logits

    def _logits(self, input_ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
        given = {cache_keyword(self.model): cache}
        if self._is_explicit:
            given["attention_mask"] = torch.ones(1, self._context, dtype=torch.long)
            if "position_ids" in inspect.signature(self.model.forward).parameters:
                given["position_ids"] = positions[None]
        return self.model(input_ids=input_ids, use_cache=True, return_dict=True, **given).logits


def _numbers_read(program: ExportedProgram) -> int:
    """Count the numbers that are read out of tensors. Sizes that depend on them are slow, or do not lower."""
    return sum(name_of(node) in ("item", "_local_scalar_dense") for node in program.graph.nodes)


def _most_telling(failures: list[LoweringError]) -> LoweringError:
    """Return the first failure to export, if any form got so far."""
    return next((each for each in failures if each.__cause__), failures[-1])


class TextGeneration(Task):
    options = ("context", "chunk")

    def __init__(self, head: Head, checkpoint: Checkpoint, request: Request):
        super().__init__(head, checkpoint, request)
        self._config = checkpoint.config.get_text_config(decoder=True)
        self.context = self._length(positions_of(self._config), _CONTEXT)
        self.chunk = min(request.chunk or _CHUNK, self.context)
        self._own_texts = self._windows_of_samples()
        self._held_out: list[Tensor] = []
        if self.preprocessor is not None and (fault := fault_in_runner(self.preprocessor)):
            message = (
                f"ExecuTorch's text runner cannot use this tokenizer: {fault}. "
                "Tokenize in your app, and call the file as a Module."
            )
            warnings.warn(message, ExportWarning, stacklevel=2)

    def load(self) -> None:
        super().load()
        for module in self.model.modules():
            # Dynamic scaling of rotary embeddings branches on the position, and starts only past the context.
            if getattr(module, "rope_type", None) == "dynamic":
                module.rope_type = "default"

    def trace(self) -> Programs:
        """Try the forms in the order of their speed, since models differ in what export can follow."""
        failures, asked = list[LoweringError](), self.chunk
        for chunk in dict.fromkeys((asked, 1)):
            programs: list[ExportedProgram] = []
            for is_explicit in (False, True):
                try:
                    with tracing(type(self.model).__name__):
                        programs.append(self._traced(self._decoder(is_explicit), chunk))
                except LoweringError as error:
                    failures.append(error)
                if programs and not _numbers_read(programs[0]):
                    break
            if programs:
                if chunk < asked:
                    cause = summary_of((failure := _most_telling(failures)).__cause__ or failure)
                    message = (
                        f"The file takes a prompt one token at a time, since more failed to export. {cause}."
                    )
                    warnings.warn(message, ExportWarning, stacklevel=2)
                return {"forward": min(programs, key=_numbers_read)}
        raise _most_telling(failures)

    def _decoder(self, is_explicit: bool) -> Decoder:
        """Return the model on a new cache, if this form gives the right logits on one."""
        tried, name = Decoder(self.model, self.context, is_explicit), type(self.model).__name__
        if tried.cache.is_empty:
            raise InputError(
                f"{name} does not keep its state in a cache of transformers, which text generation needs. "
                "Export it by hand with torch.export, for exportslim optimize."
            )
        tokens = torch.arange(3, 6)[: self.context] % self._config.vocab_size
        *_, last = (tried(*call) for call in self._chunks(tokens, 1))
        tolerance = self.request.tolerance if is_explicit else None  # It is the last form to try.
        want = self._logits_of(tokens)[-1]
        if not want.isnan().any() and not agrees(want, last.flatten(), tolerance):
            raise LoweringError(
                f"In transformers, {name} gives other logits on a cache of fixed size than without a cache. "
                "Export it by hand with torch.export, or to accept a small error, pass a larger --tolerance."
            )
        for state in tried.cache.buffers():
            state.zero_()
        return tried

    def _traced(self, decoder: Decoder, chunk: int) -> ExportedProgram:
        # A recurrence has one path for a step and another for a scan, and a program holds only one.
        self.chunk = 1 if decoder.cache.is_recurrent else chunk
        # The example's size stands for a typical call when costs are estimated, and most calls are short.
        count, example = Dim("count", min=1, max=max(self.chunk, 2)), min(self.chunk, 3)
        shapes = ({1: count}, {0: count}) if self.chunk > 1 else None
        return trace(decoder, (torch.zeros(1, example, dtype=torch.long), torch.arange(example)), shapes)

    def finish(self, programs: Programs) -> Programs:
        return {"forward": with_last_row(programs["forward"])}

    def metadata(self) -> dict[str, Any]:
        return token_metadata(
            self.model, self.context, self.chunk, getattr(self.preprocessor, "eos_token_id", None)
        )

    def save(self, folder: Path) -> None:
        super().save(folder)
        adapt_to_runner(folder)

    def pairs(self, runner: Runner) -> Iterator[Pair]:
        """Run a text that outgrows a chunk and a sliding window, and then a short one after it."""
        window = getattr(self._config, "sliding_window", None) or 0
        longest = max(self.chunk, 32, window if window < self.context else 0) + 9
        texts = [torch.randint(self._config.vocab_size, (n + _STEPS,)) for n in (longest, 2)]
        for number, text in enumerate([*texts, *self._own_texts[:1]], 1):
            tokens = text[: self.context]
            want, prompt = self._logits_of(tokens), max(len(tokens) - _STEPS, 1)
            for ids, positions in [*self._chunks(tokens[:prompt]), *self._chunks(tokens, 1)[prompt:]]:
                (got,) = runner.run("forward", (ids, positions)).outputs
                last = int(positions[-1])
                yield Pair(f"the logits at position {last} of text {number}", want[last], got.flatten())

    def calibration(self) -> list[tuple[str, Any]]:
        length = min(_TOKENS_A_TEXT, self.context)
        texts = self._own_texts or written_by(self.model, self.preprocessor, _TEXTS + _HELD_OUT_TEXTS, length)
        count = min(_HELD_OUT_TEXTS, len(texts) // 2)
        self._held_out = texts[len(texts) - count :]
        calls = [("forward", call) for text in texts[: len(texts) - count] for call in self._chunks(text)]
        return calls[:_MOST_CALLS]

    def quality(self, runner: Runner) -> LanguageQuality:
        rows, following = [], []
        for text in self._held_out:
            steps = self._chunks(text[:-1], 1)
            got = torch.cat([runner.run("forward", step).outputs[0].reshape(1, -1).clone() for step in steps])
            rows.append(torch.stack([self._logits_of(text[:-1]), got]))
            following.append(text[1:])
        (want, got), targets = torch.cat(rows, 1), torch.cat(following)
        if self.request.verify and self.chunk > 1:
            self._check_prompts(runner, self._held_out[0][:-1], want, got)
        return LanguageQuality(
            tokens=len(targets),
            is_text_the_users=bool(self._own_texts),
            kl_divergence=kl_divergence(want, got),
            perplexity=float(F.cross_entropy(got, targets).exp()),
            float_perplexity=float(F.cross_entropy(want, targets).exp()),
            top1_agreement=float((want.argmax(-1) == got.argmax(-1)).float().mean()),
        )

    def _check_prompts(self, runner: Runner, text: Tensor, want: Tensor, stepwise: Tensor) -> None:
        """Check that a text given in chunks is about as near to transformers as one given token by token."""
        calls = [call for size in (self.chunk, min(self.chunk, 11)) for call in self._chunks(text, size)]
        got = torch.cat([runner.run("forward", call).outputs[0].reshape(1, -1).clone() for call in calls])
        ends = [int(positions[-1]) for _, positions in calls]
        usual = max(kl_divergence(want, stepwise), kl_divergence(want[ends], stepwise[ends]))
        if not (found := kl_divergence(want[ends], got)) <= _CHUNKED_SLACK * usual + 1e-5:
            raise VerificationError(
                f"The file has a KL divergence of {found:.2g} on a prompt in chunks, and of {usual:.2g} "
                "token by token. Nothing was written. Please report it, and pass --chunk 1 meanwhile."
            )

    def _logits_of(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens[None], use_cache=False, return_dict=True).logits[0]

    def _chunks(self, tokens: Tensor, size: int | None = None) -> list[tuple[Tensor, Tensor]]:
        parts = (each.split(size or self.chunk) for each in (tokens, torch.arange(len(tokens))))
        return [(ids[None].clone(), positions.clone()) for ids, positions in zip(*parts, strict=True)]

    def _windows_of_samples(self) -> list[Tensor]:
        """Return the user's documents in pieces, each of which starts as a text does."""
        if not self.samples:
            return []
        start, length = self.preprocessor("").input_ids[:1], min(_TOKENS_A_TEXT, self.context)
        windows = []
        for text in self.samples:
            tokens = self.preprocessor(text, add_special_tokens=False, verbose=False).input_ids
            step = min(length - len(start), max(len(tokens) // 2, 1) if len(self.samples) == 1 else length)
            windows += [start + tokens[at : at + step] for at in range(0, len(tokens), step)]
        if len(windows := [each for each in windows if len(each) > 1]) < 2:
            raise InputError(f"{self.request.inputs} has too little text. Give a page or more.")
        return [torch.tensor(each) for each in spread(windows, 2 * _TEXTS + _HELD_OUT_TEXTS)]

    def _medium(self) -> Medium:
        return DOCUMENTS

    def _miss_preprocessor(self) -> None:
        if self.checkpoint.loaded is None:
            raise InputError(
                f"{self.checkpoint.name} has no tokenizer, which the runner needs. "
                "Save it into the checkpoint with tokenizer.save_pretrained."
            )
        super()._miss_preprocessor()
