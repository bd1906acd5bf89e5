"""ExecuTorch-style passes, under the names that its users know. They run ``optimize``'s code."""

import abc
import importlib.util
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.backends.registry import get_target
from exportslim.backends.target import GENERIC, Target
from exportslim.driver.context import Context
from exportslim.driver.repair import Repair
from exportslim.driver.repair.results import promises_of
from exportslim.errors import InputError
from exportslim.graph import private
from exportslim.graph.copying import same_structure
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, is_tensor, name_of, operator_of, source_of, tensors_of
from exportslim.graph.signature import check_is_program
from exportslim.ops import AxisRule, rule_of
from exportslim.ops.elementwise import pointwise
from exportslim.ops.families import PERMUTES, is_reshape
from exportslim.ops.qdq import is_dequantize
from exportslim.ops.rule import Rule
from exportslim.ops.work import Kind, Work
from exportslim.passes.chains import collapse_chains
from exportslim.passes.cse import eliminate_common_subexpressions
from exportslim.passes.dce import eliminate_dead_code
from exportslim.passes.joins import simplify_joins
from exportslim.passes.layout import propagate_layout
from exportslim.passes.no_ops import remove_no_ops
from exportslim.passes.requantization import drop_requantization
from exportslim.passes.slices import propagate_slices

# ExecuTorch's pass managers ask for its own base class. Without ExecuTorch, torch's will do.
if not TYPE_CHECKING and importlib.util.find_spec("executorch"):
    from executorch.exir.pass_base import ExportPass as _Base
else:
    from torch.fx.passes.infra.pass_base import PassBase as _Base

_Key = Callable[[Node], object]
_Veto = Callable[[Node], bool]


def remove_unused_parameters_pass(program: ExportedProgram) -> ExportedProgram:
    """Return a program without the parameters that are dead at any depth, or the code that read them."""
    check_is_program(program)
    editor = Editor(program)
    _run(Context(editor, GENERIC), "dead_code", partial(eliminate_dead_code, kinds=[InputKind.PARAMETER]))
    return editor.finish_program()


def _run(context: Context, name: str, rewrite: Callable[[Context], None]) -> None:
    with context.running(name):
        repair = Repair(context, promises_of(context.editor))
        rewrite(context)
        repair.run()


def _operators(targets: Iterable[object]) -> frozenset[object]:
    """Return the operators, each under its ATen and its edge name alike."""
    return frozenset(
        found for target in targets for found in (target, private.aten_operator(target)) if found
    )


def _is_among(node: Node, operators: frozenset[object]) -> bool:
    return node.target in operators or operator_of(node) in operators


class _Wrapper(_Base):
    """Works on a copy, and gives back the very module that it was given if nothing changed."""

    _target: Target = GENERIC
    _trusted: frozenset[object] = frozenset()

    @property
    def __name__(self) -> str:
        """Arm's pass manager refuses a pass without one."""
        return type(self).__qualname__

    def call(self, graph_module: GraphModule) -> PassResult:
        if not isinstance(graph_module, GraphModule):
            raise InputError(
                f"Expected a GraphModule, not {type(graph_module).__name__}. Pass program.graph_module."
            )
        calls = [node for node in graph_module.graph.nodes if operator_of(node)]
        if calls and not any("val" in node.meta for node in calls):
            raise InputError(
                'No node has meta["val"], which holds its shape. Pass a graph that was exported.'
            )
        editor = Editor(graph_module)
        _run(Context(editor, self._target, self._trusted), self.__name__, self._rewrite)
        result = editor.finish_module()
        modified = not same_structure(result, graph_module)
        return PassResult(result if modified else graph_module, modified)

    @abc.abstractmethod
    def _rewrite(self, context: Context) -> None: ...


class RemoveCloneOpsTransform(_Wrapper):
    """Remove copies and no-ops, and collapse chains of movement, but keep results from sharing memory.

    Args:
        preserve_input_output_copies: Changes nothing: a copy from an input to a result always stays.
        eliminate_quant_dequant_pairs: Also drop a dequantize and a quantize that cancel once the copy
            between them is gone.
    """

    def __init__(
        self, preserve_input_output_copies: bool = False, eliminate_quant_dequant_pairs: bool = True
    ):
        super().__init__()
        self._drops_pairs = eliminate_quant_dequant_pairs

    def _rewrite(self, context: Context) -> None:
        after_copies = {user for x in context.editor.nodes() if name_of(x) == "clone" for user in x.users}
        context.until_stable(remove_no_ops, collapse_chains, simplify_joins)
        if self._drops_pairs:
            drop_requantization(context, lambda node: node in after_copies and is_dequantize(source_of(node)))


class FuseDuplicateUsersPass(_Wrapper):
    """Compute equal values once.

    Args:
        allowed_targets: Fuse only these operators. Naming an unknown one declares it pure.
        excluded_targets: Never fuse these.
        semantic_key: Backend metadata that must also be equal. It may return lists and dicts.
    """

    def __init__(
        self,
        allowed_targets: Collection[object] | None = None,
        excluded_targets: Collection[object] | None = None,
        semantic_key: _Key | None = None,
    ):
        super().__init__()
        self._allowed = None if allowed_targets is None else _operators(allowed_targets)
        self._excluded = _operators(excluded_targets or ())
        self._target = replace(GENERIC, semantic_key=semantic_key)
        self._trusted = self._allowed or frozenset()

    def _rewrite(self, context: Context) -> None:
        eliminate_common_subexpressions(context, self._in_scope)

    def _in_scope(self, node: Node) -> bool:
        is_allowed = self._allowed is None or _is_among(node, self._allowed)
        return is_allowed and not _is_among(node, self._excluded)


def _elements_computed(work: Work) -> float:
    return 0 if work.kind in (Kind.SLICE, Kind.STRIDED_SLICE) else work.elements


def _elementwise_in_first(count: int, node: Node) -> AxisRule:
    """Return the operator's own rule, or else one by which only its first operands are sliced."""
    results = tensors_of(node)
    axes = range(results[0].dim())
    sliced = [name for name, value in list(arguments(node).items())[:count] if is_tensor(value)]
    return rule_of(node) or AxisRule(dict.fromkeys(sliced, axes), [axes] * len(results))


class PropagateSlice(_Wrapper):
    """Move slices of any step up through their producers, as far as they go.

    Args:
        target: Whose costs place the slices. By default one moves whenever fewer elements are computed.
        can_propagate: False for a node that no slice may cross.
        elementwise_targets: Further operators that work on each element alone, with broadcasting.
        additional_unary_targets: Further operators that do so on their first operand alone.
        additional_binary_targets: Further operators that do so on their first two.
        target_filters: A ``can_propagate`` for each of some operators.
    """

    def __init__(
        self,
        target: Target | str | None = None,
        can_propagate: _Veto | None = None,
        elementwise_targets: Collection[object] | None = None,
        *,
        additional_unary_targets: Collection[object] | None = None,
        additional_binary_targets: Collection[object] | None = None,
        target_filters: Mapping[object, _Veto] | None = None,
    ):
        super().__init__()
        self._target = replace(GENERIC, cost=_elements_computed) if target is None else get_target(target)
        self._can_propagate = can_propagate
        self._filters = {
            name: veto for op, veto in (target_filters or {}).items() for name in _operators([op])
        }
        self._rules: dict[object, Rule] = {
            **dict.fromkeys(_operators(additional_unary_targets or ()), partial(_elementwise_in_first, 1)),
            **dict.fromkeys(_operators(additional_binary_targets or ()), partial(_elementwise_in_first, 2)),
            **dict.fromkeys(_operators(elementwise_targets or ()), pointwise),
        }
        self._trusted = frozenset(self._rules)

    def _rewrite(self, context: Context) -> None:
        context.extra_rules, context.can_cross = self._rules, self._can_cross
        context.until_stable(propagate_slices)

    def _can_cross(self, node: Node) -> bool:
        vetoes = (self._can_propagate, self._filters.get(operator_of(node)))
        return all(allows(node) for allows in vetoes if allows)


class PropagateLayout(_Wrapper):
    """Choose layouts so that the fewest bytes are permuted, and fuse equal views and permutes.

    Args:
        permute_targets: The backend's own permutes, besides ATen's. Each takes a tensor and an order.
        can_propagate: False for a node that must keep its layout.
        semantic_key: Backend metadata by which two equal copies stay distinct.
    """

    def __init__(
        self,
        permute_targets: Collection[object] | None = None,
        can_propagate: _Veto | None = None,
        semantic_key: _Key | None = None,
    ):
        super().__init__()
        self._target = replace(GENERIC, semantic_key=semantic_key)
        self._can_propagate, self._trusted = can_propagate, frozenset(permute_targets or ())

    def _rewrite(self, context: Context) -> None:
        context.can_cross = self._can_propagate
        context.until_stable(self._fuse_copies, lambda c: propagate_layout(c, self._trusted), collapse_chains)

    def _fuse_copies(self, context: Context) -> None:
        copies = {
            node.target for node in context.editor.nodes() if is_reshape(node) or name_of(node) in PERMUTES
        }
        FuseDuplicateUsersPass(allowed_targets=copies | self._trusted)._rewrite(context)  # noqa: SLF001
