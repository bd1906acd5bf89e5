"""ExecuTorch's PT2E quantizer for Cortex-M."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from exportslim.backends.cortex_m.tools import backend_module


def cortex_m_quantizer(stays_float: Callable[[Node], bool]) -> Any:
    """Return one that takes convolutions in any memory format. By default it leaves most in float."""
    module = backend_module("quantizer.quantizer")
    from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder

    class FloatNodes(NodeFinder):
        def find_nodes(self, model: GraphModule) -> Iterator[Node]:
            return filter(stays_float, model.graph.nodes)

    made = module.CortexMQuantizer(use_explicit_layout=True)
    made.quantizers.insert(0, module.PatternQuantizer(None, FloatNodes(), made.quantizers[0].pattern_matcher))
    return made
