"""What every task tells ``export``."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from exportslim.errors import ExportWarning, InputError
from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.comparison import Pair, Runner
from exportslim.frontend.request import Request
from exportslim.frontend.samples import Medium, read_samples
from exportslim.frontend.tokenizer import is_made_up
from exportslim.verification.execution import Programs

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Head:
    """A task by its name: the auto class that loads a model for it, and the outputs that the file returns."""

    name: str
    task: type["Task"]
    auto_class: str
    outputs: tuple[str, ...] = ("logits",)
    has_labels: bool = False


class Task(ABC):
    """Making one checks all that can be checked without the weights, which ``load`` then reads.

    Attributes:
        preprocessor: The tokenizer or the processor, if there is one.
        samples: The user's inputs, as they were read.
    """

    options: tuple[str, ...] = ()  # Those of context, chunk and image_size that it takes.
    unused_weights: tuple[str, ...] = ()
    model: Any

    def __init__(self, head: Head, checkpoint: Checkpoint, request: Request):
        self.head, self.checkpoint, self.request = head, checkpoint, request
        for option in ("context", "chunk", "image_size"):
            if getattr(request, option) is not None and option not in self.options:
                raise InputError(f"--{option.replace('_', '-')} does not apply to {head.name}. Leave it out.")
        given = request.preprocessor
        self.preprocessor = self._read_preprocessor() if given is None else given
        if self.preprocessor is None:
            self._miss_preprocessor()
        self.samples = [] if request.inputs is None else read_samples(request.inputs, self._medium())

    def load(self) -> None:
        self.model = self.checkpoint.model(self._auto_class(), self.unused_weights)

    @abstractmethod
    def trace(self) -> Programs:
        """Return the methods in float32."""

    def finish(self, programs: Programs) -> Programs:
        """Return the methods as the file has them. Quantizing comes between this and ``trace``."""
        return programs

    @abstractmethod
    def pairs(self, runner: Runner) -> Iterator[Pair]:
        """Call the finished methods as an app would, and yield each output beside that of transformers."""

    @abstractmethod
    def calibration(self) -> list[tuple[str, Any]]:
        """Return calls of the traced methods on real data, by method and in order, or none."""

    def output_names(self) -> dict[str, list[str]]:
        return {"forward": list(self.head.outputs)}

    def metadata(self) -> dict[str, Any]:
        """Return the file's constant methods."""
        return {}

    def backend_config(self) -> Any:
        """Return how ExecuTorch is to emit the file, or None for its defaults."""
        return None

    def save(self, folder: Path) -> None:
        """Write what an app needs beside the file."""
        config = self.checkpoint.config
        config.to_json_file(folder / "config.json")
        if self.preprocessor is not None:
            self.preprocessor.save_pretrained(folder)
        if self.head.has_labels and (labels := config.id2label):
            lines = (" ".join(str(labels.get(index, "")).splitlines()) for index in range(max(labels) + 1))
            (folder / "labels.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def _auto_class(self) -> Any:
        return getattr(transformers, self.head.auto_class)

    @abstractmethod
    def _medium(self) -> Medium: ...

    def _read_preprocessor(self) -> Any:
        if self.checkpoint.has_own_vocabulary():
            raise InputError(
                f"The model's vocabulary is not that of {self.checkpoint.name}. "
                "Pass its tokenizer as preprocessor=."
            )
        tokenizer = self._read("tokenizer", transformers.AutoTokenizer, TOKENIZER_FILES)
        if tokenizer is not None and is_made_up(tokenizer):
            raise InputError(
                f"{self.checkpoint.name} has the settings of a tokenizer but not its vocabulary, such as "
                "tokenizer.json. Download or save all of the checkpoint."
            )
        return tokenizer

    def _read(self, part: str, auto_class: Any, names: tuple[str, ...]) -> Any:
        """Return None if there are no such files, for which transformers may make up an empty tokenizer."""
        files = self.checkpoint.files
        return files.load(part, auto_class) if any(map(files.path, names)) else None

    def _miss_preprocessor(self) -> None:
        lack = f"{self.checkpoint.name} has no tokenizer or preprocessor"
        fix = "Save one into the checkpoint with save_pretrained, or pass preprocessor= from Python."
        if self.request.inputs is not None:
            raise InputError(f"{lack} to prepare the inputs with. {fix}")
        warnings.warn(f"{lack}, so the folder has none. {fix}", ExportWarning, stacklevel=2)

    def _length(self, limit: int | None, default: int) -> int:
        """Return the context that was asked for, or else the default as far as the model allows."""
        asked = self.request.context
        if asked and limit and asked > limit:
            raise InputError(
                f"The context of {asked} is above the {limit} tokens that {self.checkpoint.name} takes. "
                f"Pass --context {limit} or less."
            )
        return asked or min(default, limit or default)


def positions_of(config: Any) -> int | None:
    """Return the most positions that a text model was made for, if its configuration says."""
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len", "n_positions")
    return next((n for name in names if isinstance(n := getattr(config, name, None), int) and n > 0), None)


def token_metadata(model: Any, context: int, chunk: int, more_ends: Any = None) -> dict[str, Any]:
    """Return what the stock runners and optimum-executorch read of a model that generates tokens."""
    config, generation = model.config.get_text_config(decoder=True), model.generation_config
    ends: list[int] = []
    for given in (generation.eos_token_id, getattr(config, "eos_token_id", None), more_ends):
        ends += given if isinstance(given, list | tuple) else [] if given is None else [given]
    found = {
        "get_max_seq_len": chunk,
        "get_max_context_len": context,
        "enable_dynamic_shape": chunk > 1,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": False,
        "get_vocab_size": config.vocab_size,
        "get_max_batch_size": 1,
        "get_bos_id": generation.bos_token_id,
        "get_eos_id": ends[0] if ends else None,
        "get_eos_ids": list(dict.fromkeys(ends)) or None,
    }
    return {name: value for name, value in found.items() if value is not None}
