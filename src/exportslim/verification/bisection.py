"""Finding what brings a fault in, by making the result again from fewer passes or fewer operators."""

import bisect
import copy
from collections.abc import Callable, Sequence

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_tensor, output_node, returned
from exportslim.verification.trees import spec_of_tuple


def first_faulty_pass(passes: Sequence[str], fails_without: Callable[[Sequence[str]], bool]) -> str | None:
    """Return the first pass with which a fault appears, or None if it appears with all of them off."""
    count = bisect.bisect_left(range(len(passes)), True, key=lambda kept: fails_without(passes[kept:]))
    return passes[count - 1] if count else None


def first_faulty_operator(program: ExportedProgram, fails: Callable[[ExportedProgram], bool]) -> Node | None:
    """Return the first operator with which a fault appears, or None if the whole program shows none."""
    calls = [node for node in program.graph.nodes if node.op == "call_function" and is_tensor(node)]
    index = bisect.bisect_left(calls, True, key=lambda last: fails(truncated(program, last)))
    return calls[index] if index < len(calls) else None


def truncated(program: ExportedProgram, last: Node) -> ExportedProgram:
    """Return a copy whose outputs are a node's result and each earlier result that is read after it.

    What the later nodes write to state or to inputs stays. The rest of them is dead code.
    """
    copied = Editor(program).finish_program()
    order = {node: position for position, node in enumerate(copied.graph.nodes)}
    end = next(position for node, position in order.items() if node.name == last.name)
    live = [
        node
        for node, position in order.items()
        if node.op == "call_function" and is_tensor(node)
        if position == end or position < end < max(map(order.__getitem__, node.users), default=0)
    ]
    results = zip(copied.graph_signature.output_specs, returned(copied.graph), strict=True)
    outputs = [(spec, node) for spec, node in results if spec.kind is not OutputKind.USER_OUTPUT]
    outputs += [(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None), node) for node in live]

    output_node(copied.graph).args = (tuple(node for _, node in outputs),)
    copied.graph_module.recompile()
    copied.graph_signature.output_specs = [spec for spec, _ in outputs]
    entry = copied.module_call_graph[0]
    entry.signature = signature = copy.copy(entry.signature)
    assert signature
    signature.out_spec = spec_of_tuple(len(live))
    return copied
