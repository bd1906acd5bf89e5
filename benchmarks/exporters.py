"""Other exporters of language models in 4 bits, as baselines, for a checkpoint with Llama's layers."""

import contextlib
import io
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import measured_command

EXPORT_LLM, OPTIMUM = "export_llm", "optimum-executorch"
CONTEXT, _CHUNK = 2048, 128


class Exported(NamedTuple):
    pte: Path
    seconds: float
    peak_bytes: int


def by_exportslim(checkpoint: str, folder: Path) -> Exported:
    options = ["-o", str(folder), "--quantize", "int4", "--context", str(CONTEXT)]
    usage = measured_command([sys.executable, "-m", "exportslim", "export", checkpoint, *options])
    return Exported(folder / "model.pte", *usage)


def by_baseline(exporter: str, checkpoint: str, cache: Path) -> Exported:
    """Return what the exporter makes, which an earlier run may have left in the cache."""
    folder = cache.resolve() / exporter / Path(checkpoint).name
    pte, note = folder / "model.pte", folder / "usage.json"
    if not note.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = {EXPORT_LLM: _export_llm, OPTIMUM: _optimum}[exporter](checkpoint, pte)
        note.write_text(json.dumps(measured_command(command)))
    return Exported(pte, *json.loads(note.read_text()))


def _optimum(checkpoint: str, output: Path) -> list[str]:
    """Install it in an environment of its own, since it pins another release of transformers."""
    environment, uv = output.parents[1] / "environment", [sys.executable, "-m", "uv", "--quiet"]
    packages = [OPTIMUM, *(f"{name}=={version(name)}" for name in ("executorch", "torch"))]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, environment], check=True)
    install = ["pip", "install", "--compile-bytecode", "--python", str(environment)]
    subprocess.run([*uv, *install, *packages], check=True)
    options = (
        "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache "
        f"--qlinear 8da4w --qlinear_group_size 32 --qembedding 8w --max_seq_len {CONTEXT}"
    )
    command = [str(environment / "bin" / "optimum-cli"), "export", "executorch", *options.split()]
    return [*command, "--model", checkpoint, "--output_dir", str(output.parent)]


def _export_llm(checkpoint: str, output: Path) -> list[str]:
    """Convert the checkpoint beside ``output``, and return the command that exports it in 4 bits."""
    import huggingface_hub
    import transformers

    # Its converter for SmolLM2 needs torchtune. The one for Qwen3 reads the same names, and does not.
    from executorch.examples.models.qwen3 import convert_weights

    config = transformers.AutoConfig.from_pretrained(checkpoint)
    weights, params = output.with_suffix(".pth"), output.with_suffix(".json")
    source = Path(huggingface_hub.hf_hub_download(checkpoint, "model.safetensors")).parent
    with contextlib.redirect_stdout(io.StringIO()):
        convert_weights(str(source), str(weights))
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
        "export.max_seq_length": _CHUNK,
        "export.max_context_length": CONTEXT,
        "export.output_name": output,
        "hydra.run.dir": output.parent,
    }
    module = "executorch.extension.llm.export.export_llm"
    return [sys.executable, "-m", module, *(f"{name}={value}" for name, value in settings.items())]
