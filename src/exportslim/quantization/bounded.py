"""Running methods for calibration, with attention over only the keys that its mask leaves.

A text fills a small part of a language model's cache, and attending to the rest would take most of the time.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch.fx import Node

from exportslim.graph.nodes import operator_of
from exportslim.lowering.attention import bound_attention
from exportslim.lowering.attention.bounds import KERNELS
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.sizes.windows import window
from exportslim.quantization.methods import Method
from exportslim.verification.calls import Call
from exportslim.verification.execution import Execution, Watcher


class BoundedExecution:
    """Its watchers see the methods' own nodes, wherever a call is still there.

    Args:
        watched: The nodes that must stay whole. A method runs as it is if one of them would not.
    """

    def __init__(self, methods: Iterable[Method], watched: Collection[Node]):
        self._originals: dict[Node, Node] = {}
        programs, modules = {}, {}
        for method in methods:
            editor, copies = method.copy()
            bound_attention(editor, Kernels(default=frozenset(KERNELS)), by_head=False)
            if any(copies[node] in editor.erased for node in watched if node in copies):
                editor, copies = method.copy()
            self._originals |= {copy: node for node, copy in copies.items()}
            programs[method.name], modules[method.name] = editor.finish_program(), editor.module
        self._execution = Execution(programs, modules)
        self.state = self._execution.state

    def run(self, call: Call, watcher: Watcher) -> list[Any]:
        def watch(node: Node, args: tuple, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
            if operator_of(node) is window:  # It has no derivative of its own.
                return args[0].narrow(*args[1:])
            return watcher(self._originals.get(node, node), args, kwargs, run)

        return self._execution.run(call.method, call.values, watch).outputs
