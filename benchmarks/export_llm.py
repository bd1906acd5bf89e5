"""ExecuTorch's own exporter of language models, as a baseline, for a checkpoint with Llama's layers."""

import contextlib
import io
import json
import sys
from pathlib import Path

import huggingface_hub
import transformers

# Its converter for SmolLM2 needs torchtune. The one for Qwen3 reads the same names, and does not.
from executorch.examples.models.qwen3 import convert_weights

from benchmarks.processes import measured_command


def exported(checkpoint: str, folder: Path, context: int, chunk: int = 128) -> tuple[Path, float, int]:
    """Return the file, the CPU time and the peak memory, which an earlier run may have left in the folder."""
    pte = folder.resolve() / f"export_llm-{Path(checkpoint).name}-{context}-{chunk}.pte"
    if not (note := pte.with_suffix(".usage")).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.redirect_stdout(io.StringIO()):
            command = _command(checkpoint, pte, context, chunk)
        note.write_text(json.dumps(measured_command(command)))
        pte.with_suffix(".pth").unlink()
    seconds, peak = json.loads(note.read_text())
    return pte, seconds, peak


def _command(checkpoint: str, output: Path, context: int, chunk: int) -> list[str]:
    """Convert the checkpoint beside ``output``, and return the command that exports it in 4 bits."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    weights, params = output.with_suffix(".pth"), output.with_suffix(".json")
    convert_weights(
        str(Path(huggingface_hub.hf_hub_download(checkpoint, "model.safetensors")).parent), str(weights)
    )
    sizes = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_hf_rope": True,
    }
    params.write_text(json.dumps(sizes))
    settings = {
        "base.checkpoint": weights,
        "base.params": params,
        "model.use_kv_cache": True,
        "model.use_sdpa_with_kv_cache": True,
        "quantization.qmode": "8da4w",
        "quantization.group_size": 32,
        "quantization.embedding_quantize": "'8,0'",
        "backend.xnnpack.enabled": True,
        "backend.xnnpack.extended_ops": True,
        "export.max_seq_length": chunk,
        "export.max_context_length": context,
        "export.output_name": output,
        "hydra.run.dir": output.parent,
    }
    module = "executorch.extension.llm.export.export_llm"
    return [sys.executable, "-m", module, *(f"{name}={value}" for name, value in settings.items())]
