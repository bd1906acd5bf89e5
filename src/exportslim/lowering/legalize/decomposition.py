"""Decomposing and legalizing, node by node, the calls that a backend does not keep whole.

Torch's own ``run_decompositions`` retraces the whole program, which takes longer than all our passes, and
stops at Core ATen, for much of which the runtime has no kernel.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    attribute_of,
    dtype_of,
    index_of,
    is_tensor,
    name_of,
    operator_of,
    shape_of,
    value_of,
)
from exportslim.lowering.kernels import Kernels, is_complex
from exportslim.lowering.legalize.data_dependent import replace_nonzero
from exportslim.lowering.legalize.formats import make_contiguous, read_in_default_order
from exportslim.lowering.legalize.legalizer import Keeps, Legalizer, is_join, loop_rule_of
from exportslim.lowering.legalize.rules.fourier import joined_by_transform
from exportslim.lowering.legalize.rules.memory import reads_addresses
from exportslim.lowering.legalize.rules.speed import convolution_as_product
from exportslim.lowering.legalize.symbolic_powers import replace_symbolic_powers
from exportslim.lowering.private import forget_unbound_symbols
from exportslim.ops import effects


def with_wrappers_inlined(program: ExportedProgram) -> ExportedProgram:
    """Return the program without the wrappers of ``no_grad`` and of an autocast that is switched off."""
    if not any(map(_wrapped_body, program.graph.nodes)):
        return program
    editor = Editor(program)
    while wrappers := list(filter(_wrapped_body, editor.module.graph.nodes)):
        for call in wrappers:
            fetch = _wrapped_body(call)
            assert fetch
            operands = call.args[call.args.index(fetch) + 1 :]
            results = Builder(editor, call).inline(attribute_of(fetch), operands)
            for getitem in list(call.users):
                editor.replace(getitem, results[index_of(getitem)])
                editor.erase(getitem)
            editor.erase(call)
            if not fetch.users:
                editor.erase(fetch)
    return editor.finish_program()


def _wrapped_body(node: Node) -> Any:
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return node.args[1]
    return node.args[4] if name == "wrap_with_autocast" and not node.args[2] else None


def functional(program: ExportedProgram) -> ExportedProgram:
    """Return the program without the writes and autocasts that ``optimize`` had to leave."""
    is_left = any(
        getattr(node.target, "__name__", "").startswith("wrap_")
        or (operator_of(node) and effects.written_by(node))
        for module in program.graph_module.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
    )
    if not is_left:
        return program
    # Torch goes by the schema of a call that it keeps whole, and would lose a write through such an alias.
    aliasing = {
        node.target for node in nodes_at_any_depth(program.graph_module) if effects.aliases_silently(node)
    }
    table = torch.export.default_decompositions().items() if aliasing else ()
    return program.run_decompositions({operator: rule for operator, rule in table if operator in aliasing})


def with_loops(program: ExportedProgram, keeps: Keeps, kernels: Kernels) -> ExportedProgram:
    """Return the program with the calls that need a loop, such as an LSTM over a dynamic length, as loops."""
    if not any(map(loop_rule_of, nodes_at_any_depth(program.graph_module))):
        return program
    editor = Editor(program)
    Legalizer(editor, keeps, kernels).expand_loops()
    return editor.finish_program()


def decomposed(editor: Editor, keeps: Keeps, kernels: Kernels) -> ExportedProgram:
    """Return a flat, functional program in calls that ``keeps`` accepts or the runtime runs, all contiguous.

    A call that no rule can bring into that form stays, for ``to_edge`` and then for the report.
    """
    replace_nonzero(editor, keeps)
    legalizer = Legalizer(editor, keeps, kernels)
    legalizer.legalize_all()
    replace_symbolic_powers(editor)
    _replace_empty_results(editor)
    if convolutions := list(filter(keeps, _convolutions_by_run_time_filters(editor))):
        legalizer.rewrite(convolutions, convolution_as_product)
        legalizer.legalize_all()
    make_contiguous(editor)
    return editor.finish_program()


def _replace_empty_results(editor: Editor) -> None:
    """Those with a dynamic size too. Kernels refuse them, and ``to_edge`` makes calls that it cannot emit."""
    graph, full = editor.module.graph, torch.ops.aten.full.default
    for node in [node for node in graph.nodes if operator_of(node) not in (None, full) and is_tensor(node)]:
        is_empty = sizes.is_empty(shape_of(node)) and not sizes.is_static(*shape_of(node))
        if is_empty and effects.is_pure(node) and editor.symbols(graph).explain(node):
            editor.replace(node, Builder(editor, node).call(full, shape_of(node), 0, dtype=dtype_of(node)))
            editor.erase(node)


def _convolutions_by_run_time_filters(editor: Editor) -> Iterator[Node]:
    """A delegate packs its filters once, so it would leave these to a kernel that is far slower."""
    varying: set[Node] = set()
    for node in editor.module.graph.nodes:
        is_input = node.op == "placeholder" and editor.stored(node) is None
        if is_input or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        if node.target is torch.ops.aten.convolution.default and node.args[1] in varying:
            yield node


def misleads_to_edge(program: ExportedProgram) -> bool:
    """Whether the program has complex tensors or ``as_strided``, which ``to_edge`` would get wrong."""
    return any(is_complex(node) or reads_addresses(node) for node in nodes_at_any_depth(program.graph_module))


def fit_for_to_edge(editor: Editor, kernels: Kernels) -> ExportedProgram:
    """Return a flat, functional program with those two legalized, and all else as it is."""
    Legalizer(editor, lambda node: True, kernels).legalize_all()
    return editor.finish_program()


def legalized_leftovers(editor: Editor, keeps: Keeps, kernels: Kernels) -> ExportedProgram | None:
    """Return an edge program with what no delegate took made legal, or None if all of it is."""
    forget_unbound_symbols(editor.fake_mode)
    edits = [replace_nonzero(editor, keeps), replace_symbolic_powers(editor), read_in_default_order(editor)]
    edits.append(_replace_stride_queries(editor))
    legalizer = Legalizer(editor, keeps, kernels)
    legalizer.legalize_all()
    joins = [node for node in editor.module.graph.nodes if is_join(node) and not kernels.links(node)]
    legalizer.rewrite(joins, joined_by_transform)
    return editor.finish_program() if any(edits) or legalizer.changed else None


def _replace_stride_queries(editor: Editor) -> bool:
    """Tracing may read a size from a stride that equals it, and the runtime has no operator for that."""
    queries = [node for node in editor.module.graph.nodes if name_of(node) == "sym_stride"]
    for node in queries:
        node.replace_all_uses_with(Builder(editor, node).size(value_of(node)))
        editor.erase(node)
    return bool(queries)
