"""The first value of a buffer that is emitted with its name.

Upstream fault: the emitter looks such a buffer's bytes up among the constants, and on a match uses the
constant's index in the separate table of first values.
"""

from executorch.exir.schema import Buffer, Tensor

from exportslim.graph.signature import bytes_by_element
from exportslim.lowering.executorch import private
from exportslim.lowering.executorch.emission import Emitted
from exportslim.lowering.state.first_values import written_buffers


def repair_named_state(emitted: Emitted) -> bool:
    """Point each named buffer at its own first value."""
    repaired = False
    for plan in emitted.plans:
        tensors = {_name_of(value.val): value.val for value in plan.values}
        for name, _, first in written_buffers(emitted.manager.exported_program(plan.name)):
            if tensor := tensors.get(name):
                table = private.initial_values(emitted.manager)
                data = bytes_by_element(first.permute(tensor.dim_order)).numpy().tobytes()
                if tensor.data_buffer_idx >= len(table) or table[tensor.data_buffer_idx].storage != data:
                    tensor.data_buffer_idx = len(table)
                    table.append(Buffer(data))
                    repaired = True
    return repaired


def _name_of(value: object) -> str | None:
    """Return the name of a planned tensor whose first value is stored in the ``.pte``."""
    if not isinstance(value, Tensor) or value.allocation_info is None or value.data_buffer_idx == 0:
        return None
    info = value.extra_tensor_info
    return info.fully_qualified_name if info and not info.location else None
