"""The targets for XNNPACK: by the delegate that we write, and by ExecuTorch's partitioner."""

import functools
import platform
from collections.abc import Callable

from exportslim.backends.target import Pass, Target, is_from
from exportslim.backends.xnnpack import rewrites, stock
from exportslim.backends.xnnpack.cost import xnnpack_cost
from exportslim.backends.xnnpack.delegate import XnnpackDelegate
from exportslim.backends.xnnpack.processors import ANY, ARM64, X86, Processors
from exportslim.backends.xnnpack.quantization import quantization_at
from exportslim.backends.xnnpack.rewrites.precision import widen_attention
from exportslim.backends.xnnpack.rewrites.softmax import shield_softmaxes
from exportslim.backends.xnnpack.rewrites.stock_faults import avoid_stock_faults
from exportslim.backends.xnnpack.subgraph import MAX_RANK

_FOR_THE_PARTITIONER: dict[str, Pass] = {
    "convolutions": rewrites.rewrite_convolutions,
    "norms": rewrites.rewrite_norms,
    "arithmetic": rewrites.rewrite_arithmetic,
    "movement": rewrites.rewrite_movement,
    "softmax": shield_softmaxes,
}
REWRITES: dict[str, Pass] = {**_FOR_THE_PARTITIONER, "precision": widen_attention}

_xnnpack = functools.partial(Target, max_rank=MAX_RANK, takes_control_flow=False, pools_may_skip=False)


def _own(name: str, processors: Processors, unchecked: Callable[[], str | None] | None = None) -> Target:
    return _xnnpack(
        name,
        functools.partial(xnnpack_cost, processors.rates),
        extra_passes=frozenset({"unrolling", "attention", "precision"}),
        # A user may take what ``optimize`` returns to ExecuTorch's partitioner, and it must be right there.
        final_passes={"stock_faults": avoid_stock_faults, "softmax": shield_softmaxes},
        delegate=XnnpackDelegate(processors),
        quantization=quantization_at(processors.rates),
        unchecked_on_host=unchecked,
    )


def _unchecked_off_arm() -> str | None:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return None
    return (
        "The file is for Arm64, and this machine runs other kernels, which may lose NaN and fail on huge "
        "numbers. Arm's own kernels were not run."
    )


OWN = _own("xnnpack", ANY)
OWN_FOR_ARM64 = _own("xnnpack-arm64", ARM64, _unchecked_off_arm)
OWN_FOR_X86 = _own("xnnpack-x86", X86)

STOCK = _xnnpack(
    "xnnpack-stock",
    stock.stock_cost,
    extra_passes=frozenset({"unrolling", "attention", *_FOR_THE_PARTITIONER}),
    moves_quantized=False,
    final_passes={"stock_faults": avoid_stock_faults},
    quantization=quantization_at(ANY.rates, widens_filters=False),
    partitioners=stock.partitioners,
    owns=functools.partial(is_from, "executorch.backends.xnnpack"),
    before_partitioning=(stock.with_softmaxes_shielded,),
    after_partitioning=(stock.leave_out_boundary_views,),
)

XNNPACK_PRESETS = {target.name: target for target in (OWN, OWN_FOR_ARM64, OWN_FOR_X86, STOCK)}
