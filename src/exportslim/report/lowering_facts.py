"""What lowering learned about a ``.pte``, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Undelegated:
    """One call that no delegate took, so that it runs on ExecuTorch's own kernels."""

    method: str
    operator: str
    module: str
    source: str
    bytes: int  # written
    reason: str = ""  # why the delegate refused it


@dataclass(frozen=True)
class MissingKernel:
    """One call that the runtime cannot run: it has no kernel, or one that refuses these arguments."""

    method: str
    operator: str
    module: str
    source: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{describe_call(self.operator, self.module, self.source)}: {self.problem}. {self.remedy}."


@dataclass(frozen=True)
class SlowFallback:
    """The undelegated calls of one operator from one source line, which take much of a method's time."""

    method: str
    operator: str
    module: str
    source: str
    share: float  # of the method's estimated time

    def __str__(self) -> str:
        call = describe_call(self.operator, self.module, self.source)
        return f"{call} runs outside the delegate, for an estimated {self.share:.0%} of the time."


@dataclass(frozen=True)
class GrowthOffer:
    """What a larger budget for constants would buy."""

    max_constant_growth: int
    saving: float  # the estimated share of the time that the convolutions now take


def describe_call(operator: str, module: str, source: str) -> str:
    """Return an operator with its place in the model, for a message."""
    return operator + (f" in module {module}" if module else "") + (f" at {source}" if source else "")


@dataclass(frozen=True)
class StockFacts:
    """The figures of ExecuTorch's own lowering of the same program, or why that failed."""

    file_bytes: int | None = None
    planned_bytes: int | None = None
    npu_sram_bytes: int | None = None
    failure: str | None = None


@dataclass(frozen=True)
class LoweringFacts:
    """Counts cover every method and every control-flow body.

    Attributes:
        partitions: Calls of a delegate.
        undelegated: The operators left outside delegates, views aside.
        planned_bytes: The memory planned for the method that needs most. A delegate's heap is extra.
        file_bytes: The size of the ``.pte``.
        npu_cycles: The NPU compiler's estimate for one call of each partition, summed.
        npu_sram_bytes: The NPU compiler's figure for the partition that needs most.
        delegate_bytes: The delegate's own peak memory, where its backend can tell.
        kernels: The operators that the file calls, as ExecuTorch's selective build names them.
        missing_kernels: The calls that the runtime cannot run.
        slow_fallbacks: The undelegated calls that are likely to dominate the run time.
        shared_state: The buffers that methods share. If there are any, only a loader that shares arenas
            takes the file.
        growth_offers: What larger values of ``max_constant_growth`` would buy, from the least.
        stage_seconds: The time that each stage of lowering took, in their order.
        backends: The backends that the runtime must have to load the file.
        stock: The same figures without exportslim, for a target on which memory decides.
    """

    partitions: int
    undelegated: tuple[Undelegated, ...]
    planned_bytes: int
    file_bytes: int
    npu_cycles: int | None = None
    npu_sram_bytes: int | None = None
    delegate_bytes: int | None = None
    kernels: tuple[str, ...] = ()
    missing_kernels: tuple[MissingKernel, ...] = ()
    slow_fallbacks: tuple[SlowFallback, ...] = ()
    shared_state: tuple[str, ...] = ()
    growth_offers: tuple[GrowthOffer, ...] = ()
    stage_seconds: Mapping[str, float] = field(default_factory=dict, compare=False)
    backends: tuple[str, ...] = ()
    stock: StockFacts | None = None
