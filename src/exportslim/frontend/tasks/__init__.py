"""The tasks, and which of them a checkpoint was saved for. Nothing here knows an architecture."""

import transformers
from transformers.models.auto import modeling_auto as auto

from exportslim.errors import InputError
from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.request import Request
from exportslim.frontend.tasks.embedding import SentenceEmbedding, has_pooling
from exportslim.frontend.tasks.encoder_decoder import SpeechToText, Translation
from exportslim.frontend.tasks.generation import TextGeneration
from exportslim.frontend.tasks.task import Head, Task
from exportslim.frontend.tasks.text import TextEncoding
from exportslim.frontend.tasks.vision import Vision

_BOXES, _QUERIES = ("logits", "pred_boxes"), ("class_queries_logits", "masks_queries_logits")
_GENERATION = Head("text-generation", TextGeneration, "AutoModelForCausalLM")
_EMBEDDING = Head("sentence-embedding", SentenceEmbedding, "AutoModel", ("sentence_embedding",))

# Each head, with transformers' table of the classes that have it. The first that has a class counts.
_CLASSES = {
    _GENERATION: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    Head(
        "speech-to-text", SpeechToText, "AutoModelForSpeechSeq2Seq"
    ): auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    Head(
        "translation", Translation, "AutoModelForSeq2SeqLM"
    ): auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Head(
        "text-classification", TextEncoding, "AutoModelForSequenceClassification", has_labels=True
    ): auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    Head(
        "token-classification", TextEncoding, "AutoModelForTokenClassification", has_labels=True
    ): auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    Head(
        "question-answering", TextEncoding, "AutoModelForQuestionAnswering", ("start_logits", "end_logits")
    ): auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    _EMBEDDING: {},
    Head(
        "image-classification", Vision, "AutoModelForImageClassification", has_labels=True
    ): auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    Head(
        "object-detection", Vision, "AutoModelForObjectDetection", _BOXES, True
    ): auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    Head(
        "semantic-segmentation", Vision, "AutoModelForSemanticSegmentation", has_labels=True
    ): auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    Head(
        "image-segmentation", Vision, "AutoModelForImageSegmentation", (*_BOXES, "pred_masks"), True
    ): auto.MODEL_FOR_IMAGE_SEGMENTATION_MAPPING_NAMES,
    Head(
        "universal-segmentation", Vision, "AutoModelForUniversalSegmentation", _QUERIES, True
    ): auto.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING_NAMES,
    Head(
        "depth-estimation", Vision, "AutoModelForDepthEstimation", ("predicted_depth",)
    ): auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
}
HEADS = {head.name: head for head in _CLASSES}


def task_for(checkpoint: Checkpoint, request: Request) -> Task:
    names = ", ".join(HEADS)
    if request.task is not None and request.task not in HEADS:
        raise InputError(f"There is no task {request.task!r}. The tasks are: {names}.")
    if (head := HEADS[request.task] if request.task else _head_of(checkpoint)) is None:
        saved_as = next(iter(checkpoint.class_names), "a model with no named class")
        raise InputError(
            f"{checkpoint.name} was saved as {saved_as}, which is for no task that export knows. Pass --task "
            f"with one of {names}; or export it with torch.export, for exportslim optimize."
        )
    classes = _names_in(_CLASSES[head].get(checkpoint.config.model_type, ()))
    is_other = classes and set(classes).isdisjoint(checkpoint.class_names) and head != _head_of(checkpoint)
    if checkpoint.loaded is not None and is_other:
        raise InputError(
            f"A {checkpoint.class_names[0]} has no head for {head.name}. Load the model by {head.auto_class}."
        )
    return head.task(head, checkpoint, request)


def _head_of(checkpoint: Checkpoint) -> Head | None:
    """A checkpoint that pools is for embeddings, unless it has been loaded with another head."""
    by_class = _head_by_class(checkpoint)
    if by_class and checkpoint.loaded is not None:
        return by_class
    return _EMBEDDING if has_pooling(checkpoint.files) else by_class


def _head_by_class(checkpoint: Checkpoint) -> Head | None:
    config, saved_as = checkpoint.config, set(checkpoint.class_names)
    own_code = getattr(config, "auto_map", None) or {}
    for head, classes in _CLASSES.items():
        own_class = (
            str(own_code.get(head.auto_class, "")).rpartition(".")[2] if head is not _EMBEDDING else ""
        )
        if own_class in saved_as or not saved_as.isdisjoint(_names_in(classes.get(config.model_type, ()))):
            return head
    possible = [head for head, classes in _CLASSES.items() if config.model_type in classes]
    # A model that also sees images generates from text alone.
    if (
        _GENERATION in possible
        and auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type) in saved_as
    ):
        return _GENERATION
    # An old checkpoint names no class, or one that has since been renamed.
    if not any(hasattr(transformers, name) for name in saved_as):
        generating = [head for head in possible if head.task is Translation]
        return next(iter(generating or (possible if len(possible) == 1 else [])), None)
    return None


def _names_in(entry: str | tuple[str, ...]) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry
