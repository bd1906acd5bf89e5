"""Exports transformers' causal language models at a tiny size, with random weights, and says which pass.

python -m tests.frontend.sweep                  # every family
python -m tests.frontend.sweep 'qwen*' gemma2   # some, by name

A family passes if its file, on the runtime, matches transformers as ``export`` verifies it.
"""

import argparse
import dataclasses
import fnmatch
import tempfile
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import exportslim
from exportslim.errors import summary_of

CONTEXT, MOST_WEIGHTS = 64, 5_000_000
# Each size, with the names that the families have for it.
SIZES = {
    0: "pad_token_id",
    1: "bos_token_id n_group topk_group n_groups mamba_n_groups n_shared_experts first_k_dense_replace",
    2: "eos_token_id num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k "
    "linear_num_key_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads",
    8: "sliding_window attention_chunk_size window_size rotary_dim qk_rope_head_dim qk_nope_head_dim "
    "state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads hidden_size_per_layer_input",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim "
    "linear_value_head_dim mamba_d_head mamba_head_dim chunk_size mamba_chunk_size kv_channels",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim intermediate_size n_inner ffn_dim dff "
    "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp ffn_hidden_size",
    128: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")
# What the sizes above get wrong for a family.
EXCEPTIONS = {
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]},
}


def tiny_settings(config):
    """Return small sizes for a configuration, with one layer of each of its kinds."""
    fields = {field.name for field in dataclasses.fields(config)}
    settings = {name: size for size, names in SIZES.items() for name in names.split() if name in fields}
    kinds = list(dict.fromkeys(getattr(config, "layer_types", None) or ()))
    depth = max(len(kinds), 2)
    settings |= {name: depth for name in DEPTHS if name in fields}
    if kinds and "layer_types" in fields:
        settings["layer_types"] = (kinds * depth)[:depth]
    if "kv_lora_rank" in fields:  # Latent attention has no groups of heads, and rotates only part of each.
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    settings |= {
        name: value for name, value in [("is_decoder", True), ("initializer_range", 0.1)] if name in fields
    }
    for name in config.sub_configs:
        if dataclasses.is_dataclass(inner := getattr(config, name, None)):
            settings[name] = tiny_settings(inner)
    return settings | EXCEPTIONS.get(config.model_type, {})


def tiny_model(family):
    config = transformers.AutoConfig.for_model(
        family, **tiny_settings(transformers.AutoConfig.for_model(family))
    )
    with torch.device("meta"):
        if (count := transformers.AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    if not model(input_ids=torch.randint(3, 128, (1, 12)), use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def outcome_of(family):
    """Return the verdict, and its cause."""
    try:
        model = tiny_model(family)
    except Exception as error:
        return "No tiny model", summary_of(error)
    with tempfile.TemporaryDirectory() as folder:
        try:
            methods = exportslim.export(model, folder, context=CONTEXT, chunk=16).report.export.methods
        except exportslim.ExportslimError as error:
            return "Wrong" if isinstance(error, exportslim.VerificationError) else "Refused", str(error)
    return "Passes" if "<=16" in methods[0] else "Passes, a token a call", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="FAMILY")
    patterns, by_verdict = parser.parse_args().patterns, defaultdict(list)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for family in dict.fromkeys(
        f for p in patterns for f in fnmatch.filter(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, p)
    ):
        verdict, cause = outcome_of(family)
        by_verdict[verdict].append(family)
        print(f"{family}: {verdict}. {cause}", flush=True)
    for verdict, families in sorted(by_verdict.items()):
        print(f"| {verdict} | {', '.join(sorted(families))} |")


if __name__ == "__main__":
    main()
