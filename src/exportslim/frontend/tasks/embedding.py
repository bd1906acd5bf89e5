"""Sentence embeddings, pooled and normalized as the checkpoint's ``modules.json`` says."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from exportslim.errors import InputError
from exportslim.frontend.checkpoint import Checkpoint, Files
from exportslim.frontend.failures import reading
from exportslim.frontend.request import Request
from exportslim.frontend.tasks.task import Head
from exportslim.frontend.tasks.text import TextEncoding, TextModel


def _weighted_mean(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _ranks(mask: Tensor) -> Tensor:
    return torch.arange(1, mask.shape[1] + 1)[:, None] * mask


def _at(states: Tensor, position: Tensor) -> Tensor:
    return states.index_select(1, position.flatten())[:, 0]


# Each mode under its present name and its older flag, in the order in which several are joined.
# A function takes the states and a float mask of the same rank.
_POOLINGS: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda states, mask: states[:, 0],
    ("max", "max_tokens"): lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    ("mean", "mean_tokens"): _weighted_mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): functools.partial(_weighted_mean, power=0.5),
    ("weightedmean", "weightedmean_tokens"): lambda states, mask: _weighted_mean(states, _ranks(mask)),
    ("lasttoken", "lasttoken"): lambda states, mask: _at(states, _ranks(mask).argmax(1)),
}
_BY_NAME = {name: pooling for (name, _), pooling in _POOLINGS.items()}


class Normalize(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


class Embedder(torch.nn.Module):
    def __init__(self, model: Any, modes: Sequence[str], after: torch.nn.Module):
        super().__init__()
        self.text, self._modes, self.after = TextModel(model, ("last_hidden_state",)), modes, after

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        (states,), mask = self.text(input_ids, attention_mask), attention_mask[..., None].float()
        return (self.after(torch.cat([_BY_NAME[mode](states, mask) for mode in self._modes], -1)),)


class SentenceEmbedding(TextEncoding):
    """Without a ``modules.json`` it gives the normalized mean. One sentence needs no token types."""

    unused_weights = ("pooler.",)
    _has_token_types = False

    def __init__(self, head: Head, checkpoint: Checkpoint, request: Request):
        super().__init__(head, checkpoint, request)
        checkpoint.files.path("modules.json", must_know=True)
        files, modules = checkpoint.files, _modules_of(checkpoint.files)
        self._modes, self._after = ["mean"], torch.nn.Sequential(*[] if modules else [Normalize()])
        for kind, folder in modules:
            with reading(files.name, f"module {folder}"):
                if kind == "Pooling":
                    self._modes = _modes_in(files, folder)
                elif kind != "Transformer":
                    self._after.append(_layer(files, kind, folder).requires_grad_(False))

    def _module(self) -> torch.nn.Module:
        return Embedder(self.model, self._modes, self._after)

    def _auto_class(self) -> Any:
        has_encoder_class = type(self.checkpoint.config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        has_own_code = "AutoModel" in (getattr(self.checkpoint.config, "auto_map", None) or ())
        return (
            transformers.AutoModelForTextEncoding
            if has_encoder_class and not has_own_code
            else transformers.AutoModel
        )

    def save(self, folder: Path) -> None:
        super().save(folder)
        # They have the prompts that a query or a document needs, and the length at which a text is cut.
        for name in ("config_sentence_transformers.json", "sentence_bert_config.json"):
            if settings := self.checkpoint.files.path(name):
                (folder / name).write_bytes(settings.read_bytes())


def has_pooling(files: Files) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules_of(files))


def _modules_of(files: Files) -> list[tuple[str, str]]:
    with reading(files.name, "modules.json"):
        return [(each["type"].rpartition(".")[2], each["path"]) for each in files.json("modules.json") or ()]


def _settings(files: Files, folder: str) -> dict[str, Any]:
    if (settings := files.json(f"{folder}/config.json")) is None:
        raise InputError(f"{files.name} lacks {folder}/config.json. Download or save all of the checkpoint.")
    return settings


def _modes_in(files: Files, folder: str) -> list[str]:
    settings = _settings(files, folder)
    modes = settings.get("pooling_mode") or [
        name for name, flag in _POOLINGS if settings.get(f"pooling_mode_{flag}")
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= _BY_NAME.keys() or settings.get("include_prompt") is False:
        raise _unknown(files, f"the pooling in {folder}")
    return modes


def _layer(files: Files, kind: str, folder: str) -> torch.nn.Module:
    if kind == "Normalize":
        return Normalize()
    if kind != "Dense":
        raise _unknown(files, f"its module {kind}")
    settings = _settings(files, folder)
    # The activation is looked up in torch alone, since importing what a checkpoint names would run it.
    package, _, activation = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or settings.get("use_residual"):
        raise _unknown(files, f"the layer in {folder}")
    linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    if path := files.path(f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := files.path(f"{folder}/pytorch_model.bin"):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise InputError(
            f"{files.name} lacks the weights in {folder}. Download or save all of the checkpoint."
        )
    linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, activation)())


def _unknown(files: Files, what: str) -> InputError:
    return InputError(
        f"{files.name} cannot be exported, since export does not know {what}. "
        "Export it by hand with torch.export, for exportslim optimize."
    )
