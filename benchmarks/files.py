"""What can be read from a ``.pte`` that this machine cannot run."""

import math
from dataclasses import dataclass

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from exportslim.lowering.executorch.patches.arenas import planned_bytes
from exportslim.lowering.executorch.private import parsed


@dataclass(frozen=True)
class Contents:
    """``boundary_bytes`` are those of the tensors that delegate calls take and return."""

    delegate_calls: int
    kernel_calls: int
    boundary_bytes: int
    planned_bytes: int
    file_bytes: int


def contents_of(pte: bytes) -> Contents:
    program = parsed(pte)
    (plan,) = program.execution_plan
    calls = [each.instr_args for chain in plan.chains for each in chain.instructions]
    delegates = [call for call in calls if isinstance(call, schema.DelegateCall)]
    kernels = [call for call in calls if isinstance(call, schema.KernelCall)]
    operands = [plan.values[index].val for call in delegates for index in call.args]
    tensors = [x for x in operands if isinstance(x, schema.Tensor)]
    boundary = sum(math.prod(x.sizes) * get_scalar_type(x.scalar_type).itemsize for x in tensors)
    return Contents(len(delegates), len(kernels), boundary, planned_bytes(program), len(pte))
