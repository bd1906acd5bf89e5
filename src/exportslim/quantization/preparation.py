"""Rewrites that leave the float results as they are, and give the graph the form that gets quantized."""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, name_of, rank_of, results_of, source_of
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.legalize.decomposition import has_early_rule, with_wrappers_inlined
from exportslim.lowering.legalize.legality import Legality
from exportslim.lowering.legalize.legalizer import apply_rules, legalize
from exportslim.lowering.legalize.rules.registry import RuleKind
from exportslim.lowering.prepare.subclasses import with_subclasses_unwrapped
from exportslim.quantization.layers import Site, site_of

_BATCH_NORMS = frozenset({"batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"})


def with_layers_exposed(program: ExportedProgram, opens_recurrent: bool) -> ExportedProgram:
    """Return the program with plain weights, no wrappers, and if asked, each recurrent layer as products."""
    program = with_wrappers_inlined(with_subclasses_unwrapped(program))
    if not opens_recurrent or not any(map(has_early_rule, program.graph.nodes)):
        return program
    editor = Editor(program)
    legality = Legality(Kernels(), lambda node: not has_early_rule(node))
    apply_rules(editor, legality, {RuleKind.EARLY})
    legalize(editor, legality)  # This unrolls the short ones.
    return editor.finish_program()


def prepared(editor: Editor) -> ExportedProgram:
    _fold_batch_norms(editor)
    _drop_pooling_indices(editor)
    return editor.finish_program()


def _drop_pooling_indices(editor: Editor) -> None:
    """Core ATen's pooling has two results, and an integer kernel has one."""
    for pool in [node for node in editor.nodes() if name_of(node) == "max_pool2d_with_indices"]:
        if set(results := results_of(pool)) == {0}:
            plain = Builder(editor, pool).call(torch.ops.aten.max_pool2d.default, *pool.args, **pool.kwargs)
            editor.replace(results[0], plain)
            editor.erase(results[0])
            editor.erase(pool)


def _fold_batch_norms(editor: Editor) -> None:
    """Into the layer before each, so that the weights which get rounded are final."""
    for norm in [node for node in editor.nodes() if name_of(node) in _BATCH_NORMS]:
        site, affine, results = site_of(editor, source_of(norm)), _affine(editor, norm), results_of(norm)
        if not isinstance(site, Site) or affine is None or set(results) != {0} or len(site.node.users) > 1:
            continue
        if site.is_convolution or (name_of(site.node) == "linear" and rank_of(site.node) == 2):
            editor.replace(results[0], _scaled_and_shifted(editor, site, *affine))
            for node in dict.fromkeys([results[0], norm, site.node]):
                editor.erase(node)


def _affine(editor: Editor, norm: Node) -> tuple[Tensor, Tensor] | None:
    """Return the factor and the offset of each channel, if they are constants."""
    args = arguments(norm)
    given = [args[name] for name in ("running_mean", "running_var", "weight", "bias")]
    mean, variance, weight, bias = values = [editor.constant(node) for node in given]
    is_constant = all(node is None or value is not None for node, value in zip(given, values, strict=True))
    if args.get("training") or not is_constant or mean is None or variance is None:
        return None
    factor = torch.rsqrt(variance + args["eps"]) * (1 if weight is None else weight.detach())
    return factor, (0 if bias is None else bias.detach()) - mean * factor


def _scaled_and_shifted(editor: Editor, site: Site, factor: Tensor, offset: Tensor) -> Node:
    build, like = Builder(editor, site.node), site.weight_node
    weight = site.weight * factor.view(-1, *[1] * (site.weight.dim() - 1))
    bias = offset if site.bias is None else site.bias * factor + offset
    return build.rebuild(
        site.node, {"weight": build.constant(weight, like), "bias": build.constant(bias, like)}
    )
