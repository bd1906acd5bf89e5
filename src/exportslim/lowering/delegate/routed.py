"""One call that stands for all the experts of a mixture, each compiled as a delegate of its own.

To ExecuTorch it is the call of a delegate that no backend has. ``executorch/patches/routed_calls.py`` then
puts a loop in its place. The loop's working memory is planned as further results of the call.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.fx import Node

from exportslim.backends.delegate import Compiled, Delegate
from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import Builder, provenance_of
from exportslim.graph.copying import attach
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import rank_of, returned, value_of
from exportslim.lowering.delegate.reference import reference_program
from exportslim.lowering.delegate.regions import Region
from exportslim.lowering.executorch import private
from exportslim.lowering.executorch.patches.routed_calls import BACKEND_ID, Expert, RoutedCall

aten = torch.ops.aten


class Routes(NamedTuple):
    """Vectors with an element for each picked row. All but ``places`` are sorted by expert.

    Attributes:
        places: The rows of the dense form, which only the reference program reads.
        ends: Where the run of this row's expert ends in these vectors.
        sources, targets: The row of the experts' input, and that of the result.
    """

    places: Node
    experts: Node
    ends: Node
    sources: Node
    targets: Node


def call_routed(
    editor: Editor,
    delegate: Delegate,
    result: Node,
    routes: Routes,
    experts: Sequence[Region],
    gathered: Mapping[Node, Node],
) -> None:
    """Replace ``result``. ``gathered`` maps an expert's input to the tensor that it is some rows of."""
    graph, builder = result.graph, Builder(editor, result.next, result)
    compiled = [_compiled(editor, delegate, region) for region in experts]
    read = [gathered.get(x, x) for _, inputs in compiled for x in inputs]
    operands = list(dict.fromkeys([*routes, *read]))
    rows = {
        x: builder.call(aten.index_select.default, whole, 0, routes.sources) for x, whole in gathered.items()
    }
    number = builder.call(aten.sum.dim_IntList, routes.experts, [0])
    runs = [builder.clone(x) for x in (routes.sources, routes.targets, result)]
    results = [result, number, *runs, *rows.values()]
    # These are positions among the arguments of the emitted call, where the results follow the operands.
    at = {x: position for position, x in enumerate([*operands, *results])}

    def expert(blob: bytes, inputs: list[Node]) -> Expert:
        gathers = [(at[gathered[x]], at[rows[x]]) for x in inputs if x in gathered]
        return Expert(blob, gathers, [at[rows.get(x, x)] for x in inputs])

    described = RoutedCall(
        delegate.backend_id,
        [tuple(expert(each.blob, inputs)) for each, inputs in compiled],
        *(at[x] for x in (routes.experts, routes.ends, routes.sources, routes.targets, *results[:5])),
    )
    program = reference_program(editor, operands, results)
    weights = private.merged_named_data([each.weights for each, _ in compiled])
    module = LoweredBackendModule(program, BACKEND_ID, described.to_bytes(), [], weights)
    module.meta = {"debug_handle_map": {}, "peak_bytes": max(each.peak_bytes for each, _ in compiled)}
    with graph.inserting_before(builder.before):
        fetch = graph.get_attr(attach(editor.module, "lowered_module", module))
        call = graph.call_function(executorch_call_delegate, (fetch, *operands))
        first = graph.call_function(operator.getitem, (call, 0))
    call.meta = {**provenance_of(result), "val": list(map(value_of, returned(program.graph)))}
    first.meta = {**provenance_of(result), "val": value_of(call)[0]}
    erase_unused(editor, builder.created)
    editor.replace(result, first)


def _compiled(editor: Editor, delegate: Delegate, region: Region) -> tuple[Compiled, list[Node]]:
    """Return an expert as the runtime loads it, and its inputs."""
    (result,) = region.results
    literals = {
        value: editor.add_constant(tensor, result.graph)
        for fragment in region.fragments.values()
        for value, tensor in fragment.literals.items()
    }
    inputs = list(dict.fromkeys([*region.inputs, *literals.values()]))
    for node in region.fragments:
        node.meta.setdefault("debug_handle", 0)
    graph = delegate.join(region.fragments, inputs, literals, region.results)
    orders = [[list(range(rank_of(x))) for x in nodes] for nodes in (inputs, region.results)]
    return delegate.compile(graph, *orders), inputs
