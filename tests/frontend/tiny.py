"""Tiny random checkpoints, and calls of an exported folder as the stock runners make them."""

import tokenizers
import torch
import transformers

from exportslim.runtime import LoadedMethod

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
VOCABULARY = 128
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": VOCABULARY}
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEMPLATE = "{% for message in messages %}Q: {{ message.content }} {% endfor %}A:"


def tokenizer(**options):
    """One token for each printable ASCII character and the space, and more to fill the vocabulary."""
    pieces = [*SPECIAL, *map(chr, range(33, 127)), "Ġ", "Ċ", "ab"]
    pieces += [f"x{number}" for number in range(VOCABULARY - len(pieces))]
    model = tokenizers.models.BPE(
        {piece: n for n, piece in enumerate(pieces)}, [("a", "b")], unk_token="<unk>"
    )
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special, **options)


def model_of(auto_class, family, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return getattr(transformers, auto_class).from_config(config).eval().requires_grad_(False)


def decoder(family="llama", **sizes):
    sizes = TOKENS | LAYERS | {"num_key_value_heads": 1, "initializer_range": 0.1} | sizes
    return model_of("AutoModelForCausalLM", family, **sizes)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def method(folder, name="forward"):
    return LoadedMethod((folder / "model.pte").read_bytes(), name)


def logits_after(forward, tokens, start, chunk):
    for ids, at in zip(
        tokens.split(chunk), torch.arange(start, start + len(tokens)).split(chunk), strict=True
    ):
        (logits,) = forward(ids[None], at)
    return logits


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4 * float(want.abs().max()), rtol=1e-4)
