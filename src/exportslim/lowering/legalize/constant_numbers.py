"""Folding ``item`` of a constant, so that the sizes which follow from it are static.

    pad(x, (self.padding.item(), 0))    ->    pad(x, (6, 0))

Export gives such a number a symbol with no bound, for which no memory can be planned. One walk folds them
all, although each may depend on the sizes that the ones before it have made static.
"""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from exportslim.analysis.aliases import Storages
from exportslim.analysis.ranges import Ranges
from exportslim.driver.cleanup import erase_unused
from exportslim.graph import private, sizes
from exportslim.graph.control_flow import Flow, Role, bodies_of, flow_of
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import attribute_of, is_tensor, name_of, source_of, substitute, value_of

_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")


def is_item(node: Node) -> bool:
    return name_of(node) in ("item", "_local_scalar_dense")


def with_items_folded(editor: Editor) -> ExportedProgram:
    _Folder(editor).fold(editor.module)
    return editor.finish_program()


class _Folder:
    def __init__(self, editor: Editor):
        self._editor, self._constants = editor, Ranges(editor)
        self._outdated: set[Node] = set()  # An operand of these has a new value.

    def fold(self, module: GraphModule) -> None:
        storages, follows_a_write = Storages(module.graph), set[Node]()
        for node in list(module.graph.nodes):
            self._editor.focus = node
            if storages.is_written(node) or not follows_a_write.isdisjoint(node.all_input_nodes):
                follows_a_write.add(node)
            if flow := flow_of(node):
                self._fold_bodies(flow)
            if is_item(node) and node not in follows_a_write and self._constants.is_known(source_of(node)):
                self._set(node, self._constants.value(source_of(node)).item())
            elif node in self._outdated and name_of(node) in _CHECKS:
                if not node.all_input_nodes:
                    self._editor.erase(node)
            elif node in self._outdated and node.op == "call_function":
                self._evaluate_again(node)
        module.recompile()

    def _fold_bodies(self, flow: Flow) -> None:
        for operand in flow.operands if flow.call in self._outdated else ():
            value = value_of(operand.use.value)
            for inside in (
                operand.inside if is_tensor(operand.use.value) or operand.role is Role.INVARIANT else ()
            ):
                self._set(
                    inside,
                    self._editor.blank(value, value.shape[1:]) if operand.role is Role.SLICED else value,
                )
        before = len(self._outdated)
        for body in flow.bodies:
            self.fold(body)
        if len(self._outdated) > before:
            self._outdated.add(flow.call)

    def _evaluate_again(self, node: Node) -> None:
        args: Any = map_arg(
            node.args, lambda x: attribute_of(x) if bodies_of(node) and x.op == "get_attr" else x
        )
        with private.ignoring_new_symbols(self._editor.fake_mode):
            value = self._editor.evaluate(node.target, args, node.kwargs)
        known = free_unbacked_symbols([x for x in map(value_of, node.all_input_nodes) if x is not None])
        # A call that still reads a size from data keeps its old value, whose symbol later nodes name.
        if value is not None and set(free_unbacked_symbols(value)) <= set(known):
            self._set(node, value)

    def _set(self, node: Node, value: Any) -> None:
        self._outdated.update(node.users)
        node.meta.pop("unbacked_bindings", None)
        self._editor.set_value(node, value := sizes.simplified(value))
        if isinstance(value, int | float):
            substitute(node, value, [user for user in node.users if user.op != "output"])
            erase_unused(self._editor, [node])
