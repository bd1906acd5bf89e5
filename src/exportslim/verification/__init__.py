"""Whether an optimized or lowered program can stand in for the original, judged by running both."""

from exportslim.verification.check import Verification, verify

__all__ = ["Verification", "verify"]
