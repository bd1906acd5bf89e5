"""Copying a loop's carry of dynamic size.

Upstream fault: the emitter copies a carry back with ``copy_``, which expects its destination to have the
right size already. A carry starts at its largest size, so the loop fails on any smaller call.
"""

from typing import Any

from executorch.exir.schema import ExecutionPlan, KernelCall, Operator, Tensor, TensorShapeDynamism

from exportslim.lowering.executorch.emission import Emitted

_COPY_INTO, _RESIZING_COPY = Operator("aten::copy_", ""), Operator("aten::alias_copy", "out")


def resize_carries(emitted: Emitted) -> bool:
    """Copy such carries with a kernel that resizes them."""
    calls = [(plan, step.instr_args) for plan in emitted.plans for step in plan.chains[0].instructions]
    copies = [(plan, call) for plan, call in calls if _fills_dynamic_tensor(plan, call)]
    for plan, call in copies:
        if _RESIZING_COPY not in plan.operators:
            plan.operators.append(_RESIZING_COPY)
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
