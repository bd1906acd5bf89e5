"""Two corrections to how ExecuTorch plans and emits a ``scan``."""

from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.schema import ExecutionPlan, KernelCall, Operator, Tensor, TensorShapeDynamism
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.graph.control_flow import Role, flows_in

_COPY_INTO, _RESIZING_COPY = Operator("aten::copy_", ""), Operator("aten::alias_copy", "out")


def with_operands_unplanned(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Plan no memory for a loop's carries and operands, which the body reads where its caller has them.

    The planner gives each a place of its own that nothing fills. For a weight that is a waste, and a
    view of any of them reads that place, so its values are wrong.
    """

    def unplan_then_convert(module: GraphModule) -> PassResult:
        _unplan_operands(module)
        return config.to_out_var_pass(module)

    # The only hook between the pass that describes tensors and the one that places them.
    return replace(config, to_out_var_pass=unplan_then_convert)


def _unplan_operands(module: GraphModule) -> None:
    for flow in flows_in(module):
        for operand in flow.operands if flow.convention.is_loop else ():
            if operand.role is not Role.SLICED:
                operand.inside[0].meta["spec"] = []
        for body in flow.bodies:
            _unplan_operands(body)


def resize_carries(plan: ExecutionPlan) -> bool:
    """Copy carries of dynamic size with a kernel that resizes them. False if there were none.

    ``copy_`` expects its destination to have the right size already, and a carry starts at its largest.
    """
    calls = [step.instr_args for chain in plan.chains for step in chain.instructions]
    copies = [call for call in calls if _fills_dynamic_tensor(plan, call)]
    if copies and _RESIZING_COPY not in plan.operators:
        plan.operators.append(_RESIZING_COPY)
    for call in copies:
        destination, source = call.args[:2]
        call.op_index, call.args = plan.operators.index(_RESIZING_COPY), [source, destination, destination]
    return bool(copies)


def _fills_dynamic_tensor(plan: ExecutionPlan, call: Any) -> bool:
    if not isinstance(call, KernelCall) or plan.operators[call.op_index] != _COPY_INTO:
        return False
    destination, source = (plan.values[index].val for index in call.args[:2])
    return (
        destination.shape_dynamism == TensorShapeDynamism.DYNAMIC_BOUND
        and call.args[0] not in plan.inputs
        and _description(destination) == _description(source)
    )


def _description(tensor: Tensor) -> tuple:
    return tensor.scalar_type, list(tensor.sizes), list(tensor.dim_order)
