"""Decomposing and legalizing, node by node, the calls that a backend does not keep whole.

Torch's own ``run_decompositions`` retraces the whole program, which takes longer than all our passes, and
stops at Core ATen, for much of which the runtime has no kernel.
"""

import functools
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.target import Target
from exportslim.driver.cleanup import erase_unused
from exportslim.driver.manager import PassManager, Schedule
from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    attribute_of,
    index_of,
    is_tensor,
    operator_of,
    output_node,
    shape_of,
    tensors_of,
)
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.legalize.formats import make_contiguous, read_in_default_order
from exportslim.lowering.legalize.legality import Keeps, Legality, must_be_rewritten
from exportslim.lowering.legalize.legalizer import ORDINARY, apply_rules, legalize
from exportslim.lowering.legalize.rules.registry import RuleKind, rules_for
from exportslim.lowering.legalize.rules.speed import has_run_time_filter
from exportslim.lowering.private import forget_unbound_symbols
from exportslim.ops import effects


def with_wrappers_inlined(program: ExportedProgram) -> ExportedProgram:
    """Return the program without the wrappers of ``vmap``, ``no_grad`` and an autocast that is off."""
    if any(map(private.is_function_transform, nodes_at_any_depth(program.graph_module))):
        return functional(program)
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
            erase_unused(editor, [fetch])
    return editor.finish_program()


def _wrapped_body(node: Node) -> Any:
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return node.args[1]
    return node.args[4] if name == "wrap_with_autocast" and not node.args[2] else None


def functional(program: ExportedProgram) -> ExportedProgram:
    """Return the program as torch retraces it, if it has writes or wrappers that we cannot remove."""
    is_left = any(
        getattr(node.target, "__name__", "").startswith("wrap_")
        or private.is_function_transform(node)
        or (operator_of(node) and effects.written_by(node))
        for node in nodes_at_any_depth(program.graph_module)
    )
    if not is_left:
        return program
    # Torch goes by the schema of a call that it keeps whole, and would lose a write through such an alias.
    aliasing = {
        node.target for node in nodes_at_any_depth(program.graph_module) if effects.aliases_silently(node)
    }
    table = torch.export.default_decompositions().items() if aliasing else ()
    rules = {operator: rule for operator, rule in table if operator in aliasing}
    return _with_results_copied(program).run_decompositions(rules)


def _with_results_copied(program: ExportedProgram) -> ExportedProgram:
    """Copy each dynamic result. Torch compares a returned view's sizes with its base's, and may fix them."""
    if all(sizes.is_static(*x.shape) for node in program.graph.nodes for x in tensors_of(node)):
        return program
    editor = Editor(program)
    output = output_node(editor.module.graph)
    for result in filter(is_tensor, output.all_input_nodes):
        if result.op == "call_function" and not sizes.is_static(*shape_of(result)):
            copy = Builder(editor, output, result).call(torch.ops.aten.clone.default, result)
            output.replace_input_with(result, copy)
    return editor.finish_program()


def without_writes(program: ExportedProgram, manager: PassManager, target: Target) -> ExportedProgram:
    """Return the program functional and otherwise as it is. Torch retraces it only if it has to."""
    no_passes = Schedule(target, frozenset(), {}, {}, {})
    return functional(manager.run(program, no_passes).program)


def with_early_rules(program: ExportedProgram, keeps: Keeps, kernels: Kernels) -> ExportedProgram:
    """Return the program after the early rules, such as the one that turns an LSTM into a loop."""
    if not any(map(has_early_rule, nodes_at_any_depth(program.graph_module))):
        return program
    editor = Editor(program)
    apply_rules(editor, Legality(kernels, keeps), {RuleKind.EARLY})
    return editor.finish_program()


def has_early_rule(node: Node) -> bool:
    return any(rule.kind is RuleKind.EARLY for rule in rules_for(node))


def decomposed(editor: Editor, keeps: Keeps, kernels: Kernels) -> ExportedProgram:
    """Return a flat, functional program in calls that ``keeps`` accepts or the runtime runs, all contiguous.

    A call that no rule can bring into that form stays, for ``to_edge`` and then for the report.
    """
    legalize(editor, Legality(kernels, lambda node: keeps(node) and not has_run_time_filter(editor, node)))
    make_contiguous(editor)
    return editor.finish_program()


def misleads_to_edge(program: ExportedProgram) -> bool:
    """Whether the program has calls that ``to_edge`` would get wrong, such as those on complex tensors."""
    return any(map(must_be_rewritten, nodes_at_any_depth(program.graph_module)))


def fit_for_to_edge(editor: Editor, kernels: Kernels) -> ExportedProgram:
    """Return a flat, functional program with those calls legalized, and all else as it is."""
    legalize(editor, Legality(kernels, lambda node: True))
    return editor.finish_program()


def legalized_leftovers(editor: Editor, keeps: Keeps, kernels: Kernels) -> ExportedProgram | None:
    """Return an edge program with what no delegate took made legal, or None if all of it is."""
    forget_unbound_symbols(editor.fake_mode)
    apply = functools.partial(apply_rules, editor, Legality(kernels, keeps))
    edits = [
        apply({RuleKind.STRIDES}),
        read_in_default_order(editor),
        apply(ORDINARY),
        apply({RuleKind.LAST}),
    ]
    return editor.finish_program() if any(edits) else None
