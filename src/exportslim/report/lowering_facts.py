"""What lowering learned about a ``.pte``, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Undelegated:
    """One call that no delegate took, so that it runs on ExecuTorch's own kernels."""

    method: str
    operator: str
    module: str
    source: str
    bytes: int  # written


@dataclass(frozen=True)
class LoweringFacts:
    """Counts cover every method and every control-flow body.

    Attributes:
        partitions: Calls of a delegate.
        undelegated: The operators left outside delegates, views aside.
        planned_bytes: The memory planned for the method that needs most. A delegate's heap is extra.
        file_bytes: The size of the ``.pte``.
        npu_cycles: Vela's estimate for one call of each Ethos-U partition, summed.
        npu_sram_bytes: Vela's figure for the Ethos-U partition that needs most.
    """

    partitions: int
    undelegated: tuple[Undelegated, ...]
    planned_bytes: int
    file_bytes: int
    npu_cycles: int | None = None
    npu_sram_bytes: int | None = None
