"""The least memory that the steps of quantization take, which is checked before the first of them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from torch.fx import Graph

from exportslim.backends.quantization import Precision
from exportslim.graph import nodes
from exportslim.quantization.layers import Layer
from exportslim.quantization.options import bytes_of
from exportslim.resources import require_memory
from exportslim.verification.execution import Programs
from exportslim.verification.needs import state_bytes


def check_calibration_fits(programs: Programs, layers: Collection[Layer]) -> None:
    """A call holds the state before and after it, and each layer's input and result."""
    by_graph = Counter[Graph]()
    for site in (site for layer in layers for site in layer.products):
        by_graph[site.node.graph] += nodes.bytes_of(site.input) + nodes.bytes_of(site.node)
    if by_graph:
        advice = "Close other programs, or export with a smaller example or a shorter cache."
        require_memory(2 * state_bytes(programs.values()) + max(by_graph.values()), "Calibrating", advice)


def check_trial_fits(programs: Programs, precisions: Mapping[Layer, Sequence[Precision]]) -> None:
    """The runtime holds the state, and packs the weights."""
    packed = sum(
        min(bytes_of(layer, each) for each in coarser or [Precision.FLOAT])
        for layer, coarser in precisions.items()
        if layer.products
    )
    advice = "Close other programs, or use a coarser scheme."
    require_memory(state_bytes(programs.values()) + packed, "Measuring the quantized program", advice)
