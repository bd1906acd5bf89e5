"""The ``tosa`` and ``ethos-u*`` targets."""

import functools
from dataclasses import replace

from torch.fx import Node

from exportslim.backends.arm.cost import RANK, RATES, cost_on
from exportslim.backends.arm.duplicates import with_duplicates_separated
from exportslim.backends.arm.partitioner import arm_partitioners
from exportslim.backends.arm.quantizer import arm_quantizer
from exportslim.backends.arm.vela import VelaWatch
from exportslim.backends.portable.kernels import bare_metal_kernels
from exportslim.backends.quantization import static_only
from exportslim.backends.target import Target, bytes_and_arithmetic, is_from


def arm_semantic_key(node: Node) -> object:
    """A node's quantization, which Arm's backend keeps in metadata once it has folded it in."""
    return [node.meta.get("input_qparams") or {}, node.meta.get("output_qparams") or {}]


TOSA = Target(
    "tosa",
    semantic_key=arm_semantic_key,
    never_shared=frozenset({"tosa::RESCALE"}),  # Vela counts on each having one reader
    max_rank=6,
    partitioners=functools.partial(arm_partitioners, "tosa"),
    owns=functools.partial(is_from, "executorch.backends.arm"),
    before_partitioning=(with_duplicates_separated,),
    monitor=VelaWatch,
    runs_on_host=False,
    quantization=static_only(functools.partial(arm_quantizer, "tosa"), bytes_and_arithmetic),
)


def _ethos_u(name: str) -> Target:
    partitioners = functools.partial(arm_partitioners, name)
    return replace(
        TOSA,
        name=name,
        cost=cost_on(name),
        max_rank=RANK,
        max_stride=3,
        partitioners=partitioners,
        kernels=bare_metal_kernels,
        saves_memory=True,
        quantization=static_only(functools.partial(arm_quantizer, name), cost_on(name)),
    )


ARM_PRESETS = {"tosa": TOSA} | {name: _ethos_u(name) for name in RATES}
