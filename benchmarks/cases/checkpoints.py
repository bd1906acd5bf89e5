"""Published checkpoints at full depth, in float32. All but DETR were chosen before any was measured."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.cases.case import Case, Head, classifier, encoder, image, next_token, padded_text, prompt


def _load(kind: str, name: str) -> Any:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def _image_classifier(name: str) -> Case:
    return Case(classifier(_load("AutoModelForImageClassification", name)), image())


def _image_embedder(name: str) -> Case:
    return Case(Head(_load("AutoModel", name), lambda result: result.pooler_output), image())


def _detector(name: str) -> Case:
    model = _load("AutoModelForObjectDetection", name)
    return Case(Head(model, lambda result: (result.logits, result.pred_boxes)), image(320))


def _text_classifier(name: str) -> Case:
    return Case(classifier(_load("AutoModelForSequenceClassification", name)), padded_text())


def _text_encoder(name: str) -> Case:
    return Case(encoder(_load("AutoModel", name)), padded_text())


def _language_model(name: str) -> Case:
    return Case(next_token(_load("AutoModelForCausalLM", name)), prompt())


def _speech_encoder(name: str) -> Case:
    """Thirty seconds of mel frames, the one length that Whisper takes."""
    model: nn.Module = _load("AutoModel", name).encoder
    return Case(encoder(model), (torch.randn(1, 80, 3000),))


def _speech_recognizer(name: str) -> Case:
    """One second of sound."""
    return Case(classifier(_load("AutoModelForCTC", name)), (torch.randn(1, 16000),))


CHECKPOINTS: dict[str, Callable[[str], Case]] = {
    "microsoft/resnet-50": _image_classifier,
    "facebook/detr-resnet-50": _detector,
    "google/vit-base-patch16-224": _image_classifier,
    "facebook/dinov2-small": _image_embedder,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _text_classifier,
    "sentence-transformers/all-MiniLM-L6-v2": _text_encoder,
    "distilbert/distilgpt2": _language_model,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _language_model,
    "openai/whisper-tiny": _speech_encoder,
    "facebook/wav2vec2-base-960h": _speech_recognizer,
}
