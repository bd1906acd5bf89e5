"""Computing in float32 what a program computes in 16 bits.

    gelu(linear(x, w))    ->    gelu(linear(x.float(), w.float())).bfloat16()

Each tensor is rounded only where its dtype shows: as a result, or for a call that gives no floats, such as a
comparison. So a result is at least as close to the exact one as it was. Weights stay as they are stored.
"""

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    Use,
    arguments,
    dtype_of,
    is_tensor,
    name_of,
    operator_of,
    output_node,
    placeholders,
    results_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.ops import effects
from exportslim.ops.families import CONVOLUTIONS, COPIES, PERMUTES, SLICES, SPLITS, is_reshape
from exportslim.ops.half import LOOKUPS, MAY_BE_HALF
from exportslim.ops.qdq import chooses_parameters, is_conversion

_MOVEMENT = PERMUTES | SLICES | SPLITS | LOOKUPS


def computes_in(program: ExportedProgram, dtypes: Collection[torch.dtype]) -> bool:
    """Return whether any call gives floats of these dtypes."""
    calls = filter(operator_of, nodes_at_any_depth(program.graph_module))
    return any(x.dtype in dtypes for node in calls for x in tensors_of(node))


def obstacle_to_widening(program: ExportedProgram) -> Node | None:
    """Return a call that reads memory and not values, and so would see the casts."""
    return next(filter(effects.reads_strides, nodes_at_any_depth(program.graph_module)), None)


def widened(editor: Editor, dtypes: Collection[torch.dtype], state: Collection[str] = ()) -> ExportedProgram:
    """Return a functional program with float32 arithmetic in place of that in these dtypes.

    Args:
        state: The written buffers that nobody outside can see. They become float32 too.
    """
    editor.journal.begin("widen")
    widener = _Widener(editor, dtypes)
    for node in placeholders(editor.module.graph):
        if editor.state_name(node) in state and widener.is_narrow(node):
            widener.widen_buffer(node)
    for node in list(editor.nodes()):
        editor.focus = node
        if effects.is_metadata_check(node) and widener.is_narrow(source_of(node)):
            editor.erase(node)
        elif operator_of(node):
            widener.visit(node)
    for index, spec in enumerate(editor.output_specs):
        use = Use(output_node(editor.module.graph), (0, index))
        if spec.target in state and widener.is_narrow(use.value):
            editor.rewire(use, widener.wide(use.value, use.user))
    erase_unused(editor, [node for node in editor.nodes() if node.op == "call_function"])
    return editor.finish_program()


class _Widener:
    def __init__(self, editor: Editor, dtypes: Collection[torch.dtype]):
        self._editor, self._dtypes = editor, dtypes
        self._wide: dict[Node, Node] = {}  # The float32 form of a narrow tensor, from before it was rounded.
        self._asked_for: set[Node] = set()  # The tensors that the model itself rounded, by a cast.
        self._from_weights: set[Node] = set()

    def is_narrow(self, x: object) -> bool:
        return isinstance(x, Node) and is_tensor(x) and dtype_of(x) in self._dtypes

    def wide(self, x: Node, reader: Node) -> Node:
        if x not in self._wide:
            builder, filter_ = Builder(self._editor, reader), self._editor.constant(x)
            if filter_ is not None and name_of(reader) in CONVOLUTIONS and x is arguments(reader)["weight"]:
                # As a plain constant it can take in a batch norm.
                self._wide[x] = builder.constant(filter_.detach().float(), like=x)
                meta = self._editor.outermost(self._wide[x]).meta
                meta["custom"] = {**meta.get("custom", {}), MAY_BE_HALF: True}
            else:
                self._wide[x] = builder.cast(x, torch.float32)
        return self._wide[x]

    def widen_buffer(self, buffer: Node) -> None:
        editor, signature, dtype = self._editor, self._editor.signature, dtype_of(buffer)
        assert signature
        signature.reset_buffer(buffer, signature.first_value(buffer).float())
        editor.set_value(buffer, editor.evaluate(torch.Tensor.float, (buffer,), {}))
        first_call = next(node for node in buffer.graph.nodes if node.op != "placeholder")
        narrow = Builder(editor, first_call, next(iter(buffer.users), buffer)).cast(buffer, dtype)
        buffer.replace_all_uses_with(narrow, delete_user_cb=lambda user: user is not narrow)
        self._wide[narrow] = buffer

    def visit(self, node: Node) -> None:
        if name_of(node) == "sym_size":
            node.replace_input_with(source_of(node), self._wide.get(source_of(node), source_of(node)))
        elif self._moves_a_weight(node):
            self._from_weights.update(() if name_of(node) in LOOKUPS else results_of(node).values())
        elif node not in self._wide and self._should_widen(node):
            self._widen(node)

    def _moves_a_weight(self, node: Node) -> bool:
        if not (is_reshape(node) or name_of(node) in _MOVEMENT) or not self.is_narrow(x := source_of(node)):
            return False
        # A table that is also a layer's transposed weight must stay one tensor, to be stored once.
        is_tied = name_of(node) in PERMUTES and any(name_of(user) in LOOKUPS for user in x.users)
        return not is_tied and (x in self._from_weights or self._editor.stored(x) is not None)

    def _should_widen(self, node: Node) -> bool:
        results, operands = tensors_of(node), list(filter(self.is_narrow, node.all_input_nodes))
        if not operands and not any(x.dtype in self._dtypes for x in results):
            return False
        if is_conversion(node) or chooses_parameters(node):
            return True
        if not effects.is_pure(node) or effects.binds_a_symbol(node) or _depends_on_dtype(node):
            return False
        if name_of(node) in COPIES and dtype_of(node) not in self._dtypes:
            # A cast there and back is meant to round, and a cast of an input or a weight does all there is.
            is_exact = source_of(node) in self._wide and source_of(node) not in self._asked_for
            return is_exact and dtype_of(node).is_floating_point
        return any(x.is_floating_point() for x in results)

    def _widen(self, node: Node) -> None:
        editor, builder = self._editor, Builder(self._editor, node)
        given = map_arg(arguments(node), lambda x: self.wide(x, node) if self.is_narrow(x) else x)
        given = map_aggregate(
            given, lambda x: torch.float32 if isinstance(x, torch.dtype) and x in self._dtypes else x
        )
        assert isinstance(given, dict)
        call = builder.rebuild(node, {name: x for name, x in given.items() if x != arguments(node)[name]})
        is_rounding = name_of(node) in COPIES and not self.is_narrow(source_of(node))
        for index, old in results_of(node).items():
            new = builder.result(call, index)
            if self.is_narrow(old):
                wide, new = new, builder.cast(new, value_of(old).dtype)
                self._wide[new] = wide
                self._asked_for.update([new] if is_rounding else [])
            editor.replace(old, new)
            if old is not node:
                editor.erase(old)
        editor.erase(node)


def _depends_on_dtype(node: Node) -> bool:
    """Return whether the call reads the bits or the limits of its dtype."""
    name, args = name_of(node), arguments(node)
    is_bitcast = name == "view" and "dtype" in args
    return is_bitcast or name in ("nan_to_num", "nextafter") or (name == "rms_norm" and args["eps"] is None)
