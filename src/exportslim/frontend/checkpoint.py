"""Where a model comes from: the hub, a folder, or the caller's memory."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from exportslim.errors import InputError
from exportslim.frontend.failures import reading
from exportslim.frontend.weights import float_copy, reloaded_in_float32

_SAVE = "save_pretrained"
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Files:
    """The files of a folder or of a repository on the hub. Without a name there are none."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    def path(self, file: str, must_know: bool = False) -> Path | None:
        """Return where the file is, once it is downloaded, or None if there is no such file.

        Without a network, a file that the cache does not know counts as absent, unless ``must_know``.
        """
        if not self.name or os.path.isdir(self.name):
            return path if self.name and (path := Path(self.name, file)).is_file() else None
        with reading(self.name, file):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError:
                if self._is_known_to_cache(file if must_know else "config.json"):
                    return None
                raise

    def _is_known_to_cache(self, file: str) -> bool:
        """The cache also records the files that the hub said it lacks."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision) is not None

    def json(self, file: str) -> Any:
        path = self.path(file)
        with reading(self.name, file):
            return path and json.loads(path.read_bytes())

    def load(self, part: str, auto_class: Any, **options: Any) -> Any:
        # Unless it is told, transformers asks on the terminal whether to run the checkpoint's code.
        with reading(self.name, part):
            return auto_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )


@dataclass(frozen=True)
class Checkpoint:
    files: Files
    config: Any
    loaded: Any = None

    @property
    def name(self) -> str:
        return self.files.name or type(self.loaded).__name__

    @property
    def class_names(self) -> list[str]:
        """The names of the model's class and of those that it derives from, as far as they are known."""
        if self.loaded is None:
            return list(self.config.architectures or ())
        return [each.__name__ for each in type(self.loaded).__mro__]

    def model(self, auto_class: Any, unused: tuple[str, ...] = ()) -> Any:
        """Return a float32 model of our own. Weights whose names start as in ``unused`` may be missing."""
        if self.loaded is not None:
            return float_copy(self.loaded)
        # An attention kernel that the configuration names may need a GPU, or be code on the hub.
        options = {"attn_implementation": None, "output_loading_info": True}
        if len(stored := self._elements_by_dtype()) == 1 and torch.float32 not in stored:
            narrow, found = self.files.load("weights", auto_class, dtype=next(iter(stored)), **options)
            with reading(self.name, "weights"):
                model = reloaded_in_float32(narrow)
        else:
            model, found = self.files.load("weights", auto_class, dtype=torch.float32, **options)
        if missing := sorted(name for name in found["missing_keys"] if not name.startswith(unused)):
            raise InputError(
                f"{self.name} lacks {len(missing)} of the weights of {type(model).__name__}, such as "
                f"{missing[0]}, which would be random. Download or save it again, or export it for the "
                "task that it was trained for."
            )
        return model.eval().requires_grad_(False)

    def dtype_of_weights(self) -> torch.dtype | None:
        """Return the dtype that most weights are stored in. The files know better than the configuration."""
        counts = self._elements_by_dtype()
        return counts.most_common(1)[0][0] if counts else self.config.dtype

    def has_own_vocabulary(self) -> bool:
        """Whether a loaded model has gained or lost tokens, so that its checkpoint's tokenizer is not its."""
        if self.loaded is None or not self.files.path("config.json"):
            return False
        configs = self.config, self.files.load("config.json", transformers.AutoConfig)
        return len({getattr(each.get_text_config(), "vocab_size", None) for each in configs}) > 1

    def _elements_by_dtype(self) -> Counter[torch.dtype]:
        counts: Counter[torch.dtype] = Counter()
        if self.loaded is not None:
            for weight in self.loaded.parameters():
                counts[weight.dtype] += weight.numel()
        for path in self._safetensors() if self.loaded is None else ():
            with reading(self.name, "weights"), safetensors.safe_open(path, "pt") as file:
                for stored in map(file.get_slice, file.keys()):
                    if "F" in (dtype := stored.get_dtype()):
                        counts[_HALVES.get(dtype, torch.float32)] += math.prod(stored.get_shape())
        return counts

    def _safetensors(self) -> list[Path]:
        single, index = _WEIGHTS[:2]
        if path := self.files.path(single):
            return [path]
        with reading(self.name, index):
            shards = set((self.files.json(index) or {"weight_map": {}})["weight_map"].values())
        return [path for shard in sorted(shards) if (path := self.files.path(shard))]


def open_checkpoint(source: Any, revision: str | None, trust_remote_code: bool) -> Checkpoint:
    """Read the configuration, and nothing that takes long."""
    if isinstance(source, transformers.PreTrainedModel):
        name = source.name_or_path
        is_local = _looks_like_a_path(name) or os.path.isdir(os.path.dirname(name))
        is_gone = is_local and not os.path.isdir(name)
        checkpoint = Checkpoint(
            Files("" if is_gone else name, revision, trust_remote_code), source.config, source
        )
    elif isinstance(source, str | os.PathLike):
        files = Files(os.path.expanduser(source), revision, trust_remote_code)
        _check_is_checkpoint(files)
        checkpoint = Checkpoint(files, files.load("config.json", transformers.AutoConfig))
    else:
        raise InputError(
            f"A {type(source).__name__} is no model of transformers. Pass one, its folder or its name. "
            "Give a module of your own to torch.export.export, and the result to exportslim.lower."
        )
    if getattr(checkpoint.config, "quantization_config", None):
        raise InputError(
            f"{checkpoint.name} is already quantized. Export its float original with --quantize."
        )
    return checkpoint


def _check_is_checkpoint(files: Files) -> None:
    name, is_folder = files.name, os.path.isdir(files.name)
    if not is_folder and os.path.exists(name):
        raise InputError(
            f"{name} is a file. Pass the folder of a checkpoint, or give a .pt2 to exportslim optimize."
        )
    if not is_folder and (not name or _looks_like_a_path(name)):
        raise InputError(f"The folder {name} does not exist. Check the path.")
    if files.path("config.json") is None:
        if files.path("adapter_config.json"):
            raise InputError(
                f"{name} is an adapter with no config.json. Save model.merge_and_unload() instead."
            )
        raise InputError(f"{name} has no config.json. Pass a checkpoint that {_SAVE} wrote.")
    if is_folder and not any(map(files.path, _WEIGHTS)):
        raise InputError(f"{name} has no weights, such as {_WEIGHTS[0]}. Save them with model.{_SAVE}.")


def _looks_like_a_path(name: str) -> bool:
    """A name on the hub has at most one slash."""
    return os.path.isabs(name) or name.startswith(".") or name.count("/") > 1
