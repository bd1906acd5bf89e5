"""Rewrites that leave the float results as they are, and give the graph the form that gets quantized."""

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.target import Target
from exportslim.driver.batch_norms import AFFINE_MAPS, BATCH_NORMS, folded_layer, layer_before
from exportslim.driver.cleanup import erase_unused
from exportslim.driver.manager import PassManager, Schedule
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import dtype_of, name_of, results_of, source_of
from exportslim.lowering import experts
from exportslim.lowering.experts.products import is_grouped
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.legalize.decomposition import functional, has_early_rule, with_wrappers_inlined
from exportslim.lowering.legalize.legality import Legality
from exportslim.lowering.legalize.legalizer import apply_rules, legalize
from exportslim.lowering.legalize.rules.registry import RuleKind
from exportslim.lowering.precision.widening import computes_in, obstacle_to_widening, widened
from exportslim.lowering.prepare.subclasses import with_subclasses_unwrapped
from exportslim.ops.half import HALVES, is_widening
from exportslim.verification.execution import Programs


def with_layers_exposed(program: ExportedProgram, opens_recurrent: bool) -> ExportedProgram:
    """Return the program with plain weights, no wrappers, and if asked, each recurrent layer as products."""
    program = with_wrappers_inlined(with_subclasses_unwrapped(program))
    if not opens_recurrent or not any(map(_opens_early, program.graph.nodes)):
        return program
    editor = Editor(program)
    legality = Legality(Kernels(), lambda node: not _opens_early(node))
    apply_rules(editor, legality, {RuleKind.EARLY})
    legalize(editor, legality)  # This unrolls the short ones.
    return editor.finish_program()


def with_experts_exposed(
    program: ExportedProgram, manager: PassManager, target: Target, disabled: Collection[str]
) -> ExportedProgram:
    """Return the program with layers of its own for each expert of a mixture."""
    delegate = target.delegate if experts.can_route(Kernels(), disabled) else None
    return experts.with_experts_split(program, manager, target, Kernels(), delegate)


def _opens_early(node: Node) -> bool:
    return has_early_rule(node) and not is_grouped(node)


def in_float32(manager: PassManager, programs: Programs, target: Target) -> Programs:
    """Return methods that compute in float32 what they did in 16 bits. Weights stay as they are stored."""
    methods = programs.values()
    if not any(computes_in(each, HALVES) for each in methods) or any(map(obstacle_to_widening, methods)):
        return programs
    no_passes = Schedule(target, frozenset(), {}, {}, {})
    return {
        name: widened(
            manager.editor(functional(manager.run(each, no_passes).program)), HALVES, manager.written
        )
        for name, each in programs.items()
    }


def prepared(editor: Editor, takes_tables: bool) -> ExportedProgram:
    if takes_tables:
        _widen_tables(editor)
    _fold_batch_norms(editor)
    _drop_pooling_indices(editor)
    return editor.finish_program()


def _widen_tables(editor: Editor) -> None:
    """Cast a 16-bit table and not its rows, so that a lookup is in float32 as any other layer is."""
    for lookup in [node for node in editor.nodes() if name_of(node) == "embedding"]:
        if dtype_of(lookup) in HALVES and editor.stored(table := source_of(lookup)) is not None:
            builder = Builder(editor, lookup)
            rows = builder.rebuild(lookup, {"weight": builder.cast(table, torch.float32)})
            casts = list(filter(is_widening, lookup.users))
            for cast in casts:
                editor.replace(cast, rows)
            editor.replace(lookup, narrow := builder.cast(rows, dtype_of(lookup)))
            erase_unused(editor, [*casts, lookup, narrow])


def _drop_pooling_indices(editor: Editor) -> None:
    """Core ATen's pooling has two results, and an integer kernel has one."""
    for pool in [node for node in editor.nodes() if name_of(node) == "max_pool2d_with_indices"]:
        if set(results := results_of(pool)) == {0}:
            plain = Builder(editor, pool).call(torch.ops.aten.max_pool2d.default, *pool.args, **pool.kwargs)
            editor.replace(results[0], plain)
            editor.erase(results[0])
            editor.erase(pool)


def _fold_batch_norms(editor: Editor) -> None:
    """Fold each, and each scale or shift, into the layer before it, so that the rounded weights are final."""
    for norm in [node for node in editor.nodes() if name_of(node) in BATCH_NORMS | AFFINE_MAPS]:
        if (layer := layer_before(norm)) and (folded := folded_layer(Builder(editor, layer), norm)):
            result = results_of(norm)[0]
            editor.replace(result, folded)
            for node in dict.fromkeys([result, norm, layer]):
                editor.erase(node)
