"""The ``cadence`` target, and the quantize and dequantize operators of its compiler.

No simulator of theirs is public, so this target has the generic costs: bytes and arithmetic.
"""

from exportslim.backends.cadence.quantizer import cadence_quantizer
from exportslim.backends.cadence.requantization import fuse_requantization
from exportslim.backends.quantization import static_only
from exportslim.backends.target import Target, bytes_and_arithmetic
from exportslim.ops.qdq import CONVERSION_NAMESPACES
from exportslim.ops.quantized import per_tensor
from exportslim.ops.rule import rule_for

_VARIANTS = ("", "_asym8s", "_asym8u", "_asym16s", "_asym16u", "_asym32s")
_CONVERSIONS = [
    f"cadence::{way}_per_tensor{variant}" for way in ("quantize", "dequantize") for variant in _VARIANTS
]

rule_for(*_CONVERSIONS, "cadence::requantize")(per_tensor)
CONVERSION_NAMESPACES.add("cadence")

CADENCE = Target(
    "cadence",
    extra_passes=frozenset({"conversions"}),
    passes={"requantize": fuse_requantization},
    runs_on_host=False,
    quantization=static_only(cadence_quantizer, bytes_and_arithmetic),
)
