"""Cadence's DSPs, whose compiler has quantize and dequantize operators of its own.

No simulator of theirs is public, so this target has the generic prices: bytes and arithmetic.
"""

from exportslim.targets.target import Target

CADENCE = Target("cadence")
