"""Every task but text generation, from a saved checkpoint to the file on the runtime."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

import exportslim
from tests.frontend import tiny

TEXT = tiny.TOKENS | tiny.LAYERS | {"max_position_embeddings": 40}
HALVES = {
    f"{half}_{name}": n
    for half in ("encoder", "decoder")
    for name, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
}
IMAGE = tiny.LAYERS | {"image_size": 32, "patch_size": 8}
LABELS = {"id2label": {0: "no", 1: "sí"}}


def exported(tmp_path, *parts, **options):
    return exportslim.export(tiny.saved(tmp_path / "source", *parts), tmp_path / "app", **options)


def check_steps(model, app, sources):
    encoder, decoder = tiny.method(app, "encoder"), tiny.method(app, "text_decoder")
    for source in sources:
        tokens, (encoded,) = torch.randint(tiny.VOCABULARY, (1, 4)), encoder(source)
        want = model(source, decoder_input_ids=tokens).logits
        for at in range(4):
            tiny.assert_close(decoder(tokens[:, at, None], encoded, torch.tensor([at]))[0], want[:, at, None])


def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 16}
    model = tiny.model_of(
        "AutoModelForSpeechSeq2Seq", "whisper", **tiny.TOKENS, **HALVES, **sizes, decoder_start_token_id=1
    )
    return model, transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def test_speech_is_projected_by_the_encoder_alone(tmp_path):
    model, extractor = whisper()
    result = exported(tmp_path, model, extractor, tiny.tokenizer())
    check_steps(model, result.folder, torch.randn(2, 1, 8, 100))
    assert result.report.export.methods[0].endswith("encoded: float32[2, 2, 50, 16]")
    assert not result.report.lowering.shared_state
    assert {"preprocessor_config.json", "tokenizer.json"} <= set(result.report.export.files)


def test_speech_is_quantized_on_the_users_sound(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for index in range(3):
        soundfile.write(tmp_path / f"{index}.wav", torch.randn(4000, 2).numpy() / 10, 8000)
    facts = exported(tmp_path, *whisper(), quantize="dynamic_int8", inputs=tmp_path).report.quantization
    assert facts.is_measured_on_runtime and 0 < facts.error < 0.05


def test_a_translator_takes_any_length(tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2}
    model = tiny.model_of("AutoModelForSeq2SeqLM", "t5", **tiny.TOKENS, **sizes, decoder_start_token_id=0)
    result = exported(tmp_path, model, tiny.tokenizer(), context=40)
    check_steps(model, result.folder, [torch.randint(tiny.VOCABULARY, (1, n)) for n in (40, 1, 7)])


@pytest.mark.parametrize(
    ("head", "family", "longest"),
    [
        ("SequenceClassification", "bert", 40),
        ("TokenClassification", "roberta", 39),
        ("QuestionAnswering", "distilbert", 40),
    ],
)
def test_a_text_model_takes_any_length_and_token_types_where_the_tokenizer_gives_them(
    head, family, longest, tmp_path
):
    model = tiny.model_of(f"AutoModelFor{head}", family, **TEXT, **LABELS)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    app = exported(tmp_path, model, tiny.tokenizer(model_input_names=names)).folder
    for length in (longest, 1):
        call = [
            torch.randint(4, 99, (1, length)),
            torch.ones(1, length).long(),
            torch.randint(2, (1, length)),
        ]
        want = model(**dict(zip(names, call, strict=False))).to_tuple()
        tiny.assert_close(torch.stack(tiny.method(app)(*call[: len(names)])), torch.stack(want))
    assert head == "QuestionAnswering" or (app / "labels.txt").read_text("utf-8") == "no\nsí\n"


def test_an_embedding_is_pooled_projected_and_normalized_as_the_checkpoint_says(tmp_path):
    model, source, dense = (
        tiny.model_of("AutoModel", "bert", **TEXT),
        tmp_path / "source",
        torch.nn.Linear(96, 8),
    )
    settings = {
        "Pooling": {f"pooling_mode_{mode}": True for mode in ("lasttoken", "mean_tokens", "cls_token")},
        "Dense": {
            "in_features": 96,
            "out_features": 8,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
        "Normalize": {},
    }
    for kind, each in settings.items():
        (source / kind).mkdir(parents=True)
        (source / kind / "config.json").write_text(json.dumps(each))
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), source / "Dense" / "model.safetensors")
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in ("Transformer", *settings)
    ]
    (source / "modules.json").write_text(json.dumps(modules))

    ids = torch.randint(4, 99, (1, 9))
    (got,) = tiny.method(exported(tmp_path, model, tiny.tokenizer()).folder)(
        ids, (torch.arange(9)[None] < 6).long()
    )
    states = model(ids[:, :6]).last_hidden_state
    tiny.assert_close(
        got, F.normalize(dense(torch.cat([states[:, 0], states.mean(1), states[:, 5]], 1)).tanh()).detach()
    )


SEGFORMER = {
    "num_encoder_blocks": 1,
    "depths": [1],
    "hidden_sizes": [8],
    "num_attention_heads": [1],
    "sr_ratios": [2],
}
SEGFORMER |= {"patch_sizes": [7], "strides": [4], "mlp_ratios": [2], "decoder_hidden_size": 8}


@pytest.mark.parametrize(
    ("head", "family", "sizes"),
    [
        ("ImageClassification", "vit", IMAGE),
        ("ObjectDetection", "yolos", IMAGE | {"image_size": [32, 32], "num_detection_tokens": 3}),
        ("SemanticSegmentation", "segformer", SEGFORMER),
        ("DepthEstimation", "glpn", SEGFORMER),
    ],
)
def test_an_image_model_takes_what_its_preprocessor_makes(head, family, sizes, tmp_path):
    model, pixels = tiny.model_of(f"AutoModelFor{head}", family, **sizes, **LABELS), torch.randn(1, 3, 32, 32)
    result = exported(tmp_path, model, transformers.ViTImageProcessor(size={"height": 32, "width": 32}))
    outputs = tiny.method(result.folder)(pixels)
    assert len(outputs) == (2 if head == "ObjectDetection" else 1)
    for got, want in zip(outputs, model(pixels).to_tuple(), strict=False):
        tiny.assert_close(got, want)
    assert "preprocessor_config.json" in result.report.export.files


def test_without_inputs_the_error_is_said_to_be_unmeasured_and_with_them_it_is_measured(tmp_path):
    image = pytest.importorskip("PIL.Image")
    model = tiny.model_of("AutoModelForImageClassification", "vit", **IMAGE)
    parts = model, transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    with pytest.warns(exportslim.ExportWarning, match="unmeasured"):
        facts = exported(tmp_path, *parts, quantize="auto").report.quantization
    assert facts.error is None and facts.bytes < facts.float_bytes / 3
    for index, mode in enumerate(("L", "RGBA", "P", "RGB")):
        image.effect_noise((40, 30), 60).convert(mode).save(tmp_path / f"{index}.PNG")
    facts = exported(tmp_path, *parts, quantize="dynamic_int8", inputs=tmp_path).report.quantization
    assert facts.held_out_calls == 1 and 0 < facts.error < 0.1


def test_the_preprocessor_makes_images_of_the_size_that_was_asked_for(tmp_path):
    model = tiny.model_of("AutoModelForSemanticSegmentation", "segformer", **SEGFORMER)
    app = exported(tmp_path, model, transformers.ViTImageProcessor(), image_size=(16, 24)).folder
    assert json.loads((app / "preprocessor_config.json").read_text())["size"] == {"height": 16, "width": 24}
