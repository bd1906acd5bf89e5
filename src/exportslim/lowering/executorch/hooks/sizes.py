"""Planning each dynamic size at its bound, and emitting what the program computes from sizes."""

from dataclasses import replace
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.replace_edge_with_backend_pass import EdgeToBackendOpsPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from exportslim.errors import InputError
from exportslim.graph import sizes
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import is_tensor, operator_of, value_of
from exportslim.graph.private import edge_overload, tree_leaves
from exportslim.lowering.sizes import windows
from exportslim.lowering.sizes.arithmetic import legalize_arithmetic
from exportslim.lowering.sizes.bounds import bound_results_of_branches, planned_size
from exportslim.report.lowering_facts import describe_call


def plan_sizes(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Replace ExecuTorch's default planning of sizes. A pass that the user chose stays."""
    is_default = type(config.sym_shape_eval_pass) is ConstraintBasedSymShapeEvalPass
    return replace(config, sym_shape_eval_pass=_PlanSizes()) if is_default else config


def emit_windows(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Put ExecuTorch's operators in the place of our stand-ins, at the first hook after the last retrace."""

    def replace_then_convert(module: GraphModule) -> PassResult:
        for node in nodes_at_any_depth(module):
            if operator_of(node) is windows.size:
                node.target, node.args = torch.ops.aten._local_scalar_dense.default, node.args[:1]
            elif operator_of(node) is windows.window:
                node.target = edge_overload(torch.ops.aten.narrow_copy.default)
        return config.to_out_var_pass(module)

    return replace(config, to_out_var_pass=replace_then_convert)


def emit_arithmetic(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Legalize the arithmetic on sizes after the last retrace, and do for the new calls what that did."""

    def legalize_then_convert(module: GraphModule) -> PassResult:
        legalize_arithmetic(module)
        for node in filter(is_tensor, nodes_at_any_depth(module)):
            if node.meta.get("spec") is None:
                node.meta["spec"] = TensorSpec.from_tensor(value_of(node))
        EdgeToBackendOpsPass()(module)
        return config.to_out_var_pass(module)

    return replace(config, to_out_var_pass=legalize_then_convert)


class _PlanSizes(PassBase):
    def call(self, graph_module: GraphModule) -> PassResult:
        bound_results_of_branches(graph_module)
        graphs = [module.graph for module in graph_module.modules() if isinstance(module, GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes):
            for spec in tree_leaves(node.meta.get("spec", [])):
                if isinstance(spec, TensorSpec):
                    _plan(node, spec)
        return PassResult(graph_module, True)


def _plan(node: Node, spec: Any) -> None:
    shape = [planned_size(size) for size in spec.shape]
    if None in shape:
        raise _needs_bound(node, shape.index(None))
    strides, elements = [0] * len(shape), 1
    for axis in reversed(spec.dim_order):
        strides[axis] = elements
        elements *= max(shape[axis] or 0, 1)
    if not sizes.is_static(*spec.stride):
        spec.stride = strides
    spec.shape, spec.stride = shape, [int(sizes.simplified(stride)) for stride in spec.stride]


def _needs_bound(node: Node, axis: int) -> InputError:
    call = describe_call(label_of(node), module_of(node), source_line_of(node))
    return InputError(
        f"Memory cannot be planned for {call}: axis {axis} of its result depends on data and has no upper "
        "bound. Give it one in the model, with torch._check(size <= limit)."
    )
