"""Replacing regions by calls of the delegate, and compiling those calls in the edge dialect."""

import operator

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.tensor import dim_order_from_stride
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.delegate import Delegate, note_refusal
from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import provenance_of
from exportslim.graph.copying import attach
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import attribute_of, output_node, returned, source_of, value_of
from exportslim.lowering.delegate.reference import reference_program
from exportslim.lowering.delegate.regions import Partition, Region
from exportslim.lowering.executorch.operators import delegate_calls

aten = torch.ops.aten

_PENDING = "subgraph"


def with_regions_called(editor: Editor, delegate: Delegate) -> ExportedProgram:
    """Return the program with a call for each region. The calls still wait for ``compile_calls``."""
    graph, partition = editor.module.graph, Partition(editor, delegate)
    for node, reason in partition.refusals.items():
        note_refusal(node, reason)
    for handle, node in enumerate(graph.nodes, start=1):
        if node.op == "call_function":
            node.meta.setdefault("debug_handle", handle)
    calls = {region: _call(editor, delegate, region) for region in partition.regions}
    for region, (_, _, *results) in calls.items():
        for old, new in zip(region.results, results, strict=True):
            old.replace_all_uses_with(new)
    scheduled = [
        node for step in partition.schedule for node in (calls[step] if isinstance(step, Region) else [step])
    ]
    output, kept = output_node(graph), set(scheduled)
    for node in scheduled:
        output.prepend(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # its operand's strides may have changed
    dead = [node for node in graph.nodes if node not in kept and node.op not in ("placeholder", "output")]
    for node in dead:
        node.args, node.kwargs = (), {}
    for node in dead:
        editor.erase(node)
    erase_unused(editor, graph.find_nodes(op="placeholder"))
    return editor.finish_program()


def _call(editor: Editor, delegate: Delegate, region: Region) -> list[Node]:
    """Return the nodes that fetch a region's delegate, call it and take its results."""
    graph, inputs = editor.module.graph, region.inputs
    literals = {
        value: editor.add_constant(tensor, graph)
        for fragment in region.fragments.values()
        for value, tensor in fragment.literals.items()
    }
    operands = list(dict.fromkeys([*inputs, *literals.values()]))
    program = reference_program(editor, operands, region.results)
    pending = LoweredBackendModule(program, delegate.backend_id, b"", [])
    pending.meta = {_PENDING: delegate.join(region.fragments, operands, literals, region.results)}
    with graph.inserting_before(output_node(graph)):
        fetch = graph.get_attr(attach(editor.module, "lowered_module", pending))
        call = graph.call_function(executorch_call_delegate, (fetch, *operands))
        results = [
            graph.call_function(operator.getitem, (call, index)) for index in range(len(region.results))
        ]
    call.meta = {**provenance_of(region.results[-1]), "val": list(map(value_of, returned(program.graph)))}
    for old, new, value in zip(region.results, results, value_of(call), strict=True):
        new.meta = {**provenance_of(old), "val": value}
    return [fetch, call, *results]


def compile_calls(program: ExportedProgram, delegate: Delegate) -> None:
    """Compile each call that still waits, in place, now that its arguments' dim orders are final."""
    for call in delegate_calls(program.graph_module):
        pending = attribute_of(fetch := source_of(call))
        if _PENDING in (pending.meta or {}):
            inputs = [_dim_order(value_of(x)) for x in call.args[1:]]
            compiled = delegate.compile(pending.meta[_PENDING], inputs, list(map(_dim_order, value_of(call))))
            ready = LoweredBackendModule(
                pending.original_module, delegate.backend_id, compiled.blob, [], compiled.weights
            )
            ready.meta = {"debug_handle_map": {}, "peak_bytes": compiled.peak_bytes}
            setattr(program.graph_module, str(fetch.target), ready)


def _dim_order(tensor: torch.Tensor) -> list[int]:
    return list(dim_order_from_stride(tensor.stride()))
