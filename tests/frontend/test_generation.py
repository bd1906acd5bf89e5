"""Language models, called as the stock text runner calls them, and by that runner itself."""

import json

import pytest
import torch
import transformers

import exportslim
from exportslim.cli import main
from exportslim.frontend.checkpoint import open_checkpoint
from exportslim.frontend.stock_runner import sample
from exportslim.frontend.tokenizer import as_a_question, fault_in_runner, with_its_start
from exportslim.verification.on_runtime import Session
from tests.frontend import sweep, tiny

TWO = {"num_hidden_layers": 2}
FAMILIES = {
    "gemma3_text": TWO
    | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": TWO | {"layer_types": ["conv", "full_attention"]},
    "opt": {"ffn_dim": 32},  # It reads its position from the cache as a number.
    "bamba": TWO | {"attn_layer_indices": [1], "mamba_n_heads": 4},  # It counts from zero in every call.
    "mamba": {"state_size": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_state_follows_a_text_and_restarts_with_the_next(family, tmp_path):
    model = tiny.decoder(family, **FAMILIES[family])
    exportslim.export(model, tmp_path, context=64, chunk=16, preprocessor=tiny.tokenizer(), verify=False)
    forward, (chunk,) = tiny.method(tmp_path), tiny.method(tmp_path, "get_max_seq_len")()
    assert chunk == (1 if family in ("bamba", "mamba") else 16)
    for prompt in (61, 1):
        tokens = torch.randint(tiny.VOCABULARY, (prompt + 3,))
        want = model(tokens[None]).logits
        tiny.assert_close(tiny.logits_after(forward, tokens[:prompt], 0, chunk), want[:, prompt - 1, None])
        for at in range(prompt, len(tokens)):
            tiny.assert_close(tiny.logits_after(forward, tokens[at : at + 1], at, chunk), want[:, at, None])


def test_a_model_that_is_wrong_on_a_static_cache_is_refused_before_it_is_traced(tmp_path):
    model = sweep.tiny_model("gpt_neo")
    with pytest.raises(exportslim.LoweringError, match="other logits on a cache of fixed size"):
        exportslim.export(model, tmp_path, context=64, preprocessor=tiny.tokenizer(), verify=False)
    assert not list(tmp_path.iterdir())


def test_the_command_writes_a_folder_that_the_stock_runner_generates_from(tmp_path, capfd):
    model, tokenizer = tiny.decoder().to(torch.bfloat16), tiny.tokenizer(chat_template=tiny.TEMPLATE)
    source, app = tiny.saved(tmp_path / "source", model, tokenizer), tmp_path / "new" / "app"
    assert main(["export", str(source), "-o", str(app), "--context", "80"]) == 0
    assert "> Why is the sky blue?" in capfd.readouterr().out

    facts = json.loads((app / "report.json").read_text())["export"]
    assert (
        facts["files"] == sorted(file.name for file in app.iterdir()) and "tokenizer.json" in facts["files"]
    )
    assert facts["is_file_compared"] and facts["largest_error"] < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(app).chat_template == tiny.TEMPLATE
    assert tiny.method(app, "get_eos_ids")() == [2]

    model, found = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), sample(app)
    prompt = tokenizer(as_a_question(tokenizer, found.prompt), return_tensors="pt").input_ids
    tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    assert found.text.startswith(tokenizer.decode(tokens).removesuffix("</s>"))


def test_a_loaded_model_keeps_its_width_in_the_file_and_is_left_as_it_was(tmp_path):
    model = tiny.decoder(vocab_size=8192).to(torch.float16).train()
    with pytest.warns(exportslim.ExportWarning, match="no tokenizer"):
        exported = exportslim.export(model, tmp_path, context=32)
    assert model.training and model.dtype == torch.float16
    assert (tmp_path / "model.pte").stat().st_size < 2.2 * model.num_parameters()
    assert exported.report.export.methods == [
        "forward(input_ids: int64[1, <=32], cache_position: int64[<=32]) -> logits: float32[1, 1, 8192]"
    ]
    assert exported.report.lowering.planned_bytes < 32 * 8192 * 4, "it computes the logits of every token"


@pytest.mark.parametrize("has_text", [False, True])
def test_four_bits_need_no_data_and_the_report_has_the_divergence(has_text, tmp_path):
    (text := tmp_path / "notes.txt").write_text("A few words of the user's own. " * 8, encoding="utf-8-sig")
    model, app = tiny.decoder(vocab_size=2048), tmp_path / "app"
    report = exportslim.export(
        model,
        app,
        context=32,
        preprocessor=tiny.tokenizer(),
        quantize="int4",
        inputs=text if has_text else None,
    ).report
    assert {layer.precision for layer in report.quantization.layers} >= {"int4", "dynamic_int8"}
    assert report.lowering.planned_bytes < 32 * 2048 * 4, "it computes the logits of every token"

    forward, tokens, quality = tiny.method(app), torch.randint(4, 98, (32,)), report.export.quality
    got = torch.cat([tiny.logits_after(forward, tokens[at : at + 1], at, 1)[0] for at in range(32)])
    want = model(tokens[None]).logits[0].log_softmax(-1)
    divergence = float((want.exp() * (want - got.log_softmax(-1))).sum(-1).mean())
    assert divergence / 4 < quality.kl_divergence == report.quantization.error < divergence * 4
    assert quality.is_text_the_users == has_text and 0.3 < quality.top1_agreement <= 1
    assert quality.perplexity == pytest.approx(quality.float_perplexity, rel=0.1)


def test_a_quantized_file_that_is_wrong_on_prompts_alone_is_refused(tmp_path, monkeypatch):
    def run(session, method, call, right=Session.run):
        return right(session, method, (call[0].flip(1), call[1]))

    monkeypatch.setattr(Session, "run", run)
    with pytest.raises(exportslim.VerificationError, match="on a prompt in chunks"):
        exportslim.export(
            tiny.decoder(), tmp_path, context=32, preprocessor=tiny.tokenizer(), quantize="weight_int8"
        )


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_a_checkpoint_in_16_bits_is_read_as_transformers_reads_it_in_float32(family, tmp_path):
    tiny.decoder(family, **FAMILIES[family], vocab_size=16384).to(torch.bfloat16).save_pretrained(tmp_path)
    got = open_checkpoint(tmp_path, None, False).model(transformers.AutoModelForCausalLM)
    want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(got)), dict(tensors(want)), atol=0, rtol=0)
    assert not got.get_input_embeddings().weight.untyped_storage().resizable(), "it is not mapped"


def test_the_runner_gets_a_tokenizer_of_sentencepiece_and_its_first_token():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "t", "o", "▁t", "▁to"]
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece: n for n, piece in enumerate(pieces)},
        merges=[("▁", "t"), ("▁t", "o")],
        add_bos_token=True,
    )
    assert fault_in_runner(tokenizer) is None and fault_in_runner(tiny.tokenizer()) is None
    assert "no form" in fault_in_runner(transformers.ByT5Tokenizer())
    assert with_its_start(tokenizer, "to") == with_its_start(tokenizer, "<s>to") == "<s>to"
    assert as_a_question(tiny.tokenizer(chat_template="{{ raise_exception('no') }}"), "to") is None
