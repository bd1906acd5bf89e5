"""Each wrong source or option gets one message before the long work, and no folder is left half written."""

import json
import types

import huggingface_hub
import numpy
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import errors as hub

import exportslim
from exportslim import InputError
from exportslim.files import atomic_folder
from exportslim.frontend import steps
from exportslim.frontend.folder import check_destination
from exportslim.frontend.samples import IMAGES, LINES, read_samples
from exportslim.frontend.tasks.generation import TextGeneration
from tests.frontend import tiny


@pytest.fixture
def source(tmp_path):
    return tiny.saved(tmp_path / "source", tiny.decoder(max_position_embeddings=64), tiny.tokenizer())


@pytest.fixture
def refused(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "tracing", lambda _: pytest.fail("the long work began"))

    def check(source, words, **options):
        with pytest.raises(InputError, match=words):
            exportslim.export(source, tmp_path / "app", **options)
        assert not (tmp_path / "app").exists()

    return check


def configure(source, **changes):
    (source / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | changes)
    )


def answer(kind):
    return kind("no", response=types.SimpleNamespace(headers={}, request=None))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (answer(hub.RepositoryNotFoundError), "Check the name"),
        (answer(hub.GatedRepoError), "is gated"),
        (answer(hub.RevisionNotFoundError), "no such revision"),
        (answer(hub.RemoteEntryNotFoundError), "has no config.json"),
        (hub.LocalEntryNotFoundError("no"), "cannot be reached"),
    ],
)
def test_what_the_hub_answers_is_explained(error, words, refused, monkeypatch):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    refused("nobody/nothing", words)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("config.json", "no config.json"), ("model.*", "no weights"), ("tokenizer*", "no tokenizer")],
)
def test_a_missing_file_is_named(pattern, words, source, refused):
    for file in source.glob(pattern):
        file.unlink()
    refused(source, words)


def test_weights_that_are_missing_or_cut_short_are_refused(source, refused):
    weights = safetensors.torch.load((file := source / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    refused(source, "lacks 1 of the weights.*model.norm.weight")
    file.write_bytes(file.read_bytes()[:-100])
    refused(source, "Cannot read the weights")


def test_wrong_sources_and_options_are_refused(source, refused, tmp_path):
    refused(tmp_path / "elsewhere", "does not exist")
    refused(source / "config.json", "is a file")
    refused(torch.nn.Linear(2, 2), "no model of transformers")
    refused(source, "--context 64 or less", context=65)
    refused(source, "The tasks are", task="dancing")
    refused(source, "does not apply", image_size=(8, 8))
    refused(source, "no scheme", quantize="int3")
    refused(source, "no pass", disable=["nothing"])
    refused(source, "which .* is not", inputs=source / "config.json")
    configure(source, architectures=["LlamaModel"])
    refused(source, "LlamaModel, which is for no task")
    refused(source, "lacks 1 of the weights", task="text-classification")
    refused(source, "takes its ranges from real data", task="text-classification", quantize="static_int8")


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(source, refused, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    configure(source, model_type="own", auto_map={"AutoConfig": "own.Config"})
    refused(source, "--trust-remote-code")
    assert not (tmp_path / "ran").exists()
    refused(source, "has no attribute 'Config'", trust_remote_code=True)
    assert (tmp_path / "ran").exists()


def test_a_file_that_differs_from_transformers_replaces_nothing(source, tmp_path, monkeypatch):
    app = exportslim.export(source, tmp_path / "app", chunk=1).folder
    before = {file.name: file.read_bytes() for file in app.iterdir()}
    right = TextGeneration.finish

    def with_a_wrong_weight(self, programs):
        programs = right(self, programs)
        weights = programs["forward"].state_dict
        name = next(name for name in weights if name.endswith("model.norm.weight"))
        weights[name] = torch.nn.Parameter(weights[name] * 1.01, requires_grad=False)
        return programs

    monkeypatch.setattr(TextGeneration, "finish", with_a_wrong_weight)
    with pytest.raises(exportslim.VerificationError, match="differs from transformers"):
        exportslim.export(source, app, chunk=1)
    assert {file.name: file.read_bytes() for file in app.iterdir()} == before
    (app / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        check_destination(app)


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    (app := tmp_path / "app").mkdir(mode=0o700)
    (app / "old").touch()
    with pytest.raises(KeyboardInterrupt), atomic_folder(app) as draft:
        (draft / "new").touch()
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == [app, app / "old"]
    with atomic_folder(app) as draft:
        (draft / "new").touch()
    assert sorted(tmp_path.rglob("*")) == [app, app / "new"] and app.stat().st_mode & 0o777 == 0o700


def test_text_from_windows_reads_the_same_or_is_refused_by_name(tmp_path):
    (file := tmp_path / "lines.txt").write_bytes("one\r\n\r\ndos é\r\n".encode("utf-8-sig"))
    assert read_samples(file, LINES) == ["one", "dos é"]
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        file.write_bytes("dos é.".encode(encoding))
        with pytest.raises(InputError, match=r"lines\.txt as UTF-8"):
            read_samples(file, LINES)


def test_a_tokenizer_without_its_vocabulary_is_refused(source, refused):
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    refused(source, "but not its vocabulary")


def test_a_loaded_model_is_refused_with_another_head_or_vocabulary(source, refused):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    refused(model, "no head for text-classification", task="text-classification")
    model.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    refused(model, "Pass its tokenizer")


def test_pooling_that_the_cache_knows_nothing_of_is_not_guessed(refused, tmp_path, monkeypatch):
    cached, commit = tmp_path / "cache" / "models--owner--encoder", "a" * 40
    model = tiny.model_of("AutoModel", "bert", **tiny.TOKENS, **tiny.LAYERS)
    tiny.saved(cached / "snapshots" / commit, model, tiny.tokenizer())
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    refused("owner/encoder", "cannot be reached", task="sentence-embedding")


def test_only_the_users_own_files_are_in_the_way(source, refused, tmp_path):
    refused(source, "is inside", dump_dir=tmp_path / "app" / "dumps")
    (app := tmp_path / "app").mkdir()
    (app / ".DS_Store").touch()
    check_destination(app)


def test_an_image_of_16_bits_keeps_its_shades(tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.fromarray(numpy.array([[0, 128 * 257, 65535]], dtype="uint16")).save(tmp_path / "ramp.png")
    assert numpy.asarray(read_samples(tmp_path, IMAGES)[0])[0, :, 0].tolist() == [0, 128, 255]
