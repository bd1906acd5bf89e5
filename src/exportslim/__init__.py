"""Makes torch.export and ExecuTorch programs faster, with the same results.

Names load on first use, so that the command's ``--help`` does not wait for torch, and only
lowering imports ExecuTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from exportslim.errors import (
    ExportslimError,
    ExportWarning,
    InputError,
    LoweringError,
    LoweringWarning,
    PassError,
    QuantizationError,
    VerificationError,
)

__version__ = "0.2.0"

if TYPE_CHECKING:
    from exportslim import passes
    from exportslim.backends.arm.presets import arm_semantic_key
    from exportslim.backends.registry import get_target
    from exportslim.backends.target import Target
    from exportslim.driver.manager import Result
    from exportslim.frontend import Exported, export
    from exportslim.lowering import Lowered, lower
    from exportslim.ops import AxisRule, register_rule
    from exportslim.ops.checking import check_rule
    from exportslim.ops.work import Kind, Work
    from exportslim.pipeline import optimize
    from exportslim.quantization import Quantized, quantize
    from exportslim.report import Report
    from exportslim.verification import Verification, verify

_HOMES = {
    "AxisRule": "ops",
    "Exported": "frontend",
    "Kind": "ops.work",
    "Lowered": "lowering",
    "Quantized": "quantization",
    "Report": "report",
    "Result": "driver.manager",
    "Target": "backends.target",
    "Verification": "verification",
    "Work": "ops.work",
    "arm_semantic_key": "backends.arm.presets",
    "check_rule": "ops.checking",
    "export": "frontend",
    "get_target": "backends.registry",
    "lower": "lowering",
    "optimize": "pipeline",
    "quantize": "quantization",
    "register_rule": "ops",
    "verify": "verification",
}

__all__ = [
    "AxisRule",
    "ExportWarning",
    "Exported",
    "ExportslimError",
    "InputError",
    "Kind",
    "Lowered",
    "LoweringError",
    "LoweringWarning",
    "PassError",
    "QuantizationError",
    "Quantized",
    "Report",
    "Result",
    "Target",
    "Verification",
    "VerificationError",
    "Work",
    "arm_semantic_key",
    "check_rule",
    "export",
    "get_target",
    "lower",
    "optimize",
    "passes",
    "quantize",
    "register_rule",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "passes":
        return importlib.import_module("exportslim.passes")
    if name not in _HOMES:
        raise AttributeError(f"module 'exportslim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"exportslim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
