"""Every suite, by the name that the command takes."""

import torch

from benchmarks.suites import (
    backends,
    convolutions,
    end_to_end,
    experts,
    export,
    flow,
    language,
    large,
    memory,
    models,
    npu,
    padding,
    quantization,
    rewrites,
    scale,
)
from benchmarks.suites.suite import Cells, Settings

SUITES = {
    "architectures": models.ARCHITECTURES,
    "full-depth": models.FULL_DEPTH,
    "checkpoints": models.CHECKPOINTS,
    "convolutions": convolutions.CONVOLUTIONS,
    "end-to-end": end_to_end.ONE_COMMAND,
    "padding": padding.PADDING,
    "experts": experts.EXPERTS,
    "export": export.EXPORT,
    "quantization": quantization.QUANTIZATION,
    "rewrites": rewrites.REWRITES,
    "flow": flow.FLOW,
    "language": language.LANGUAGE,
    "npu": npu.NPU,
    "coreml": backends.COREML,
    "vulkan": backends.VULKAN,
    "cortex-m": backends.CORTEX_M,
    "scale": scale.SCALE,
    "memory": memory.MEMORY,
    "large": large.LARGE,
}


def measure_case(suite: str, case: str, settings: Settings) -> Cells:
    torch.manual_seed(0)
    return SUITES[suite].measure(SUITES[suite].cases[case], settings)
