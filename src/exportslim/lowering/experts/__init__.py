"""Mixtures of experts, which run only the experts that a token is routed to.

A model may write them as a grouped product, as a product with gathered weights, or as a loop. All three first
become one dense form, in which every expert is a layer with a weight of its own:

    cat([expert(x) for expert in experts]).index_select(0, places)

That is plain ATen with no size from data, so the passes and ``quantize`` treat each expert as any layer. Just
before partitioning, each such pick becomes a call that runs an expert on the picked rows alone.

    picks.py      emits the dense form, and finds it again
    stacks.py     finds the stored matrices behind an operand
    products.py   splits grouped products, and products with gathered weights
    masks.py      finds the masks by which a loop selects each expert's tokens
    loops.py      joins the turns of such a loop
    rows.py       rebuilds calls on other rows
    routing.py    turns a pick into a routed call
"""

from collections.abc import Collection

from torch.export import ExportedProgram

from exportslim.backends.delegate import Delegate
from exportslim.backends.target import Target
from exportslim.driver.manager import PassManager
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.lowering.executorch.patches.routed_calls import KERNELS
from exportslim.lowering.experts import loops, products
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.legalize.decomposition import with_early_rules, without_writes
from exportslim.lowering.legalize.rules.generic import is_beyond_core


def can_route(kernels: Kernels, disabled: Collection[str]) -> bool:
    return "route_experts" not in disabled and all(map(kernels.has, KERNELS))


def with_experts_split(
    program: ExportedProgram,
    manager: PassManager,
    target: Target,
    kernels: Kernels,
    delegate: Delegate | None,
) -> ExportedProgram:
    """Return the program with its experts in the dense form.

    Gathers and loops already skip the other experts, so they stay unless a ``delegate`` will be routed to.
    """
    if any(map(products.is_grouped, nodes_at_any_depth(program.graph_module))):
        products.split_grouped(editor := manager.editor(program))
        program = with_early_rules(editor.finish_program(), lambda x: not products.is_grouped(x), kernels)
    if delegate is None:
        return program
    nodes = list(nodes_at_any_depth(program.graph_module))
    may_gather = any(map(products.looks_up_matrices, nodes))
    if not (loops.may_loop(nodes) or (may_gather and products.gathered_in(manager.editor(program)))):
        return program
    editor = manager.editor(without_writes(program, manager, target))
    products.split_gathered(editor)
    loops.join_loops(editor, lambda node: delegate.keeps(node) or is_beyond_core(node))
    return editor.finish_program()
