"""The families of processors that a file may be written for.

XNNPACK picks its kernels on the device, so a file must guard against the faults of every kernel that it may
meet. Declarations and costs read this description, and never ask which processor they run on.
"""

from dataclasses import dataclass

from exportslim.backends import timing


@dataclass(frozen=True)
class Processors:
    """How fast XNNPACK's kernels are on a family, and what they get wrong on some member of it.

    Attributes:
        members: The speeds of its kinds of processor. The one that matters most comes last: another
            algorithm must take no more time there, and less on all of them together.
        comparisons_drop_nan: The instructions for a minimum and a maximum may return the operand that is
            not NaN, as on x86. That affects those two operators, ``exp``, pooling and float16 clamps.
        roots_are_estimated: A square root refines an estimate, which fails for huge numbers, as on x86.
        sigmoid_overflows: A float32 sigmoid is NaN beyond about 1e26, as with AVX-512.
        products_drop_nan: A matrix product gives its lower bound in place of NaN, as with Arm's SME.
    """

    members: tuple[timing.Rates, ...]
    comparisons_drop_nan: bool = True
    roots_are_estimated: bool = True
    sigmoid_overflows: bool = True
    products_drop_nan: bool = True

    @property
    def rates(self) -> timing.Rates:
        """The speeds that rewrites and ``quantize`` weigh, which are those of the first member."""
        return self.members[0]


ANY = Processors((timing.X86, timing.AVX2, timing.NEON))
X86 = Processors((timing.AVX2,))
ARM64 = Processors(
    (timing.NEON,), comparisons_drop_nan=False, roots_are_estimated=False, sigmoid_overflows=False
)
