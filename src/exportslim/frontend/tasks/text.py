"""Text classification, token classification and question answering, for any length up to the model's."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.comparison import Pair, Runner
from exportslim.frontend.request import Request
from exportslim.frontend.samples import LINES, Medium
from exportslim.frontend.tasks.task import Head, Task, positions_of
from exportslim.frontend.tracing import trace
from exportslim.verification.execution import Programs

# Memory is planned for the longest text, so a model's own limit is the default only up to a point.
_LONGEST_BY_DEFAULT, _WITHOUT_A_LIMIT = 8192, 512
_TYPICAL, _LONGEST_TO_VERIFY = 32, 512


class TextModel(torch.nn.Module):
    def __init__(self, model: Any, outputs: tuple[str, ...]):
        super().__init__()
        self.model, self._outputs = model, outputs
        self._no_cache = (
            {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        )

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(
            input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **types, **self._no_cache
        )
        return tuple(output[name] for name in self._outputs)


class TextEncoding(Task):
    options = ("context",)

    def __init__(self, head: Head, checkpoint: Checkpoint, request: Request):
        super().__init__(head, checkpoint, request)
        self._config = checkpoint.config.get_text_config()
        self._limit_to(positions_of(self._config))

    def load(self) -> None:
        super().load()
        # A table of positions that has a padding row numbers them from the row after it.
        positions, tokens = positions_of(self._config), self.model.get_input_embeddings()
        for table in self.model.modules():
            is_of_positions = table is not tokens and getattr(table, "num_embeddings", 0) == positions
            if positions and is_of_positions and getattr(table, "padding_idx", None) is not None:
                self._limit_to(positions - table.padding_idx - 1)

    def _limit_to(self, positions: int | None) -> None:
        self.context = self._length(positions, _LONGEST_BY_DEFAULT if positions else _WITHOUT_A_LIMIT)

    def _module(self) -> torch.nn.Module:
        return TextModel(self.model, self.head.outputs)

    @property
    def _has_token_types(self) -> bool:
        is_given = "token_type_ids" in getattr(self.preprocessor, "model_input_names", ())
        return is_given and "token_type_ids" in inspect.signature(self.model.forward).parameters

    def trace(self) -> Programs:
        example, length = (
            self._random_call(min(_TYPICAL, self.context)),
            Dim("length", min=1, max=self.context),
        )
        return {"forward": trace(self._module(), example, tuple({1: length} for _ in example))}

    def metadata(self) -> dict[str, Any]:
        return {"get_max_seq_len": self.context, "get_max_batch_size": 1, "enable_dynamic_shape": True}

    def pairs(self, runner: Runner) -> Iterator[Pair]:
        longest, module = min(self.context, _LONGEST_TO_VERIFY), self._module()
        calls = [self._random_call(longest), self._random_call(min(3, longest))]
        calls += [
            self._random_call(min(19, longest), padding=min(7, longest // 2)),
            *map(self._prepared, self.samples[:2]),
        ]
        for call in calls:
            outputs = zip(self.head.outputs, module(*call), runner.run("forward", call).outputs, strict=True)
            yield from (
                Pair(f"{name} for {call[0].numel()} tokens", want, got) for name, want, got in outputs
            )

    def calibration(self) -> list[tuple[str, Any]]:
        return [("forward", self._prepared(sample)) for sample in self.samples]

    def _prepared(self, line: str) -> tuple[Tensor, ...]:
        """A tab separates the two texts of a pair, such as a question and its passage."""
        found = self.preprocessor(
            *line.split("\t", 1), truncation=True, max_length=self.context, return_tensors="pt"
        )
        types = (found["token_type_ids"],) if self._has_token_types else ()
        return found["input_ids"], torch.ones_like(found["input_ids"]), *types

    def _random_call(self, length: int, padding: int = 0) -> tuple[Tensor, ...]:
        """The text ends as the model expects, since some classify by the state at that token."""
        real, config = length - padding, self._config
        ids = torch.randint(min(5, config.vocab_size - 1), config.vocab_size, (1, real))
        if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
            ids[0, -1] = end
        filler = getattr(config, "pad_token_id", None) or 0
        call = F.pad(ids, (0, padding), value=filler), F.pad(torch.ones_like(ids), (0, padding))
        second = (torch.arange(length)[None] > real // 2) & (getattr(config, "type_vocab_size", 0) > 1)
        return (*call, second.long()) if self._has_token_types else call

    def _medium(self) -> Medium:
        return LINES
