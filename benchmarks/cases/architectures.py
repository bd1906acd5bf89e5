"""Public architectures with random weights, which need no download.

A name that ends in ``_2l`` has two layers, which inflates what a final slice saves. At full depth it
is in ``FULL_DEPTH``, or else among the checkpoints.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torchvision
import transformers
from torch import Tensor, nn

from benchmarks.cases.cached_decoder import CachedDecoder
from benchmarks.cases.case import Case, Head, classifier, encoder, image, next_token, padded_text, prompt

_SMALL_VIT = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
_SMOL_LM = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def as_if_trained(build: Callable[[], Case]) -> Case:
    """New models have biases of 0 and norms of 1, which an optimizer could fold away unfairly."""
    case = build()
    with torch.no_grad():
        for parameter in case.module.parameters():
            if (parameter == parameter.flatten()[0]).all():
                parameter.add_(torch.empty_like(parameter).normal_(std=0.05))
        case.module.eval()
        if norms := [module for module in case.module.modules() if isinstance(module, nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum = None  # so that one batch sets the statistics
                norm.train()
            case.module(*case.inputs)
    return case


def vit_small() -> Case:
    config = transformers.ViTConfig(num_labels=1000, **_SMALL_VIT)
    return Case(classifier(transformers.ViTForImageClassification(config)), image())


def whisper_encoder() -> Case:
    model = transformers.WhisperModel(transformers.WhisperConfig(max_source_positions=500))
    return Case(encoder(model.encoder), (torch.randn(1, 80, 1000),))


def wav2vec2(layers: int) -> Case:
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=layers))
    return Case(classifier(model), (torch.randn(1, 16000),))


def swin() -> Case:
    """The first two stages of Swin-T."""
    stages = {"depths": [2, 2], "num_heads": [3, 6]}
    model = torchvision.models.SwinTransformer(patch_size=[4, 4], embed_dim=96, window_size=[7, 7], **stages)
    return Case(model, image())


def mobilevit() -> Case:
    """MobileViT-XXS with one transformer layer a stage."""
    config = transformers.MobileViTConfig(
        num_labels=1000,
        expand_ratio=2.0,
        hidden_sizes=[64, 80, 96],
        neck_hidden_sizes=[16, 16, 24, 48, 64, 80, 320],
    )
    model = transformers.MobileViTForImageClassification(config)
    for stage in model.mobilevit.encoder.layer:
        if hasattr(stage, "transformer"):
            del stage.transformer.layer[1:]
    return Case(classifier(model), image(256))


def segformer() -> Case:
    config = transformers.SegformerConfig(num_labels=19, depths=[1] * 4)
    return Case(classifier(transformers.SegformerForSemanticSegmentation(config)), image(256))


def convnext() -> Case:
    config = transformers.ConvNextConfig(num_labels=1000, depths=[1] * 4)
    return Case(classifier(transformers.ConvNextForImageClassification(config)), image())


def mobilenet_v3() -> Case:
    return Case(torchvision.models.mobilenet_v3_small(), image())


def shufflenet_v2() -> Case:
    model = torchvision.models.ShuffleNetV2(
        stages_repeats=[2, 3, 2], stages_out_channels=[24, 116, 232, 464, 1024]
    )
    return Case(model, image())


def resnet18() -> Case:
    return Case(torchvision.models.resnet18(), image())


def fcn_resnet50() -> Case:
    """A segmentation network whose last two stages are dilated."""
    model = torchvision.models.segmentation.fcn_resnet50(weights_backbone=None)
    return Case(Head(model, lambda result: result["out"]), image(128))


def bert(layers: int) -> Case:
    config = transformers.BertConfig(vocab_size=4000, num_hidden_layers=layers)
    return Case(classifier(transformers.BertForSequenceClassification(config)), padded_text())


def gpt2(layers: int) -> Case:
    return Case(next_token(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers))), prompt())


def llama(layers: int) -> Case:
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=layers, **_SMOL_LM)
    return Case(next_token(transformers.LlamaForCausalLM(config)), prompt())


def llama_dynamic(layers: int) -> Case:
    return replace(llama(layers), dynamic_shapes=[{1: torch.export.Dim("length", min=2, max=256)}])


def decode_step() -> Case:
    return Case(CachedDecoder(), (torch.randn(1, 1, CachedDecoder.WIDTH), torch.tensor([0])))


class Focus(nn.Module):
    """YOLOv5's space to depth."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=1)


def yolo_focus() -> Case:
    block = partial(torchvision.ops.Conv2dNormActivation, activation_layer=nn.SiLU, inplace=False)
    stem = nn.Sequential(Focus(), block(12, 32), block(32, 64, stride=2), block(64, 128, stride=2))
    return Case(stem, image(320))


_FIXED = (vit_small, whisper_encoder, swin, mobilevit, segformer, convnext, mobilenet_v3, shufflenet_v2)
_SHORTENED = (wav2vec2, bert, gpt2, llama, llama_dynamic)

ARCHITECTURES: dict[str, Callable[[], Case]] = {
    **{build.__name__: build for build in (*_FIXED, yolo_focus, decode_step)},
    **{f"{build.__name__}_2l": partial(build, 2) for build in _SHORTENED},
}
FULL_DEPTH: dict[str, Callable[[], Case]] = {
    **{build.__name__: partial(build, 12) for build in (bert, gpt2)},
    **{build.__name__: build for build in (resnet18, fcn_resnet50)},
}
