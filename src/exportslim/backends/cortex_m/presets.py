"""The ``cortex-m*`` targets, and what the optimizer knows of their kernels."""

import functools
from typing import Any

import torch
from torch.fx import Node

from exportslim.backends.cortex_m.cost import cortex_m_cost
from exportslim.backends.cortex_m.library import MAX_RANK, NAMESPACE, CmsisNn, needs_contiguous
from exportslim.backends.cortex_m.quantizer import cortex_m_quantizer
from exportslim.backends.cortex_m.tools import PACKAGE, backend_module
from exportslim.backends.portable.kernels import bare_metal_kernels
from exportslim.backends.quantization import static_only
from exportslim.backends.target import Target, is_from, no_partitioners
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, is_tensor, rank_of, shape_of
from exportslim.ops.qdq import CONVERSION_NAMESPACES
from exportslim.ops.quantized import per_tensor
from exportslim.ops.rule import AxisRule, rule_for

aten = torch.ops.aten

_PROCESSORS = ("m0", "m0plus", "m3", "m4", "m7", "m23", "m33", "m35p", "m55", "m85")

rule_for(f"{NAMESPACE}::quantize_per_tensor", f"{NAMESPACE}::dequantize_per_tensor")(per_tensor)
CONVERSION_NAMESPACES.add(NAMESPACE)


@rule_for(*(f"{NAMESPACE}::quantized_{name}" for name in ("add", "mul", "div")))
def _binary(node: Node) -> AxisRule | None:
    """These kernels broadcast along one axis at most, so nothing crosses a call that broadcasts."""
    operands = {name: x for name, x in arguments(node).items() if is_tensor(x)}
    if not all(sizes.same_shape(shape_of(x), shape_of(node)) for x in operands.values()):
        return None
    axes = range(rank_of(node))
    return AxisRule(dict.fromkeys(operands, axes), [axes])


@rule_for(f"{NAMESPACE}::quantized_activation")
def _lookup(node: Node) -> AxisRule:
    axes, (x, table) = range(rank_of(node)), arguments(node)
    return AxisRule({x: axes, table: [None]}, [axes])


def _kernels() -> frozenset[str]:
    backend_module("ops.operators")
    return bare_metal_kernels("backends/cortex_m/ops/operators.yaml")


def _owns(name: str, given: Any) -> bool:
    config = getattr(given, "target_config", None)
    return is_from(PACKAGE, given) and getattr(config, "target_string", name) == name


def _cortex_m(name: str) -> Target:
    return Target(
        name,
        cortex_m_cost,
        max_rank=MAX_RANK,
        extra_passes=frozenset({"conversions"}),
        partitioners=no_partitioners,
        owns=functools.partial(_owns, name),
        takes_control_flow=False,
        runs_on_host=False,
        quantization=static_only(cortex_m_quantizer, cortex_m_cost),
        keeps=(aten.linear.default, aten.hardsigmoid.default, aten.hardswish.default, aten.silu.default),
        needs_contiguous=needs_contiguous,
        kernels=_kernels,
        library=CmsisNn(name),
        saves_memory=True,
    )


CORTEX_M_PRESETS = {f"cortex-{each}": _cortex_m(f"cortex-{each}") for each in _PROCESSORS}
