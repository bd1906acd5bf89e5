"""The sizes of the arenas of planned memory."""

import itertools
import math

from executorch.exir.schema import Program, Tensor, TensorShapeDynamism
from executorch.exir.tensor import get_scalar_type

from exportslim.lowering.executorch.emission import Emitted

STATE_ARENA = 2  # The planner puts the buffers of all methods there, if it is asked to share them.
_OVERREAD = 64  # As the planner allows after the arena of activations.
_TOO_SMALL = 1


def make_room_for_views(emitted: Emitted) -> bool:
    """Grow each arena to hold its tensors at their bounds.

    Upstream fault: the planner gives a view no room of its own, and a loose bound can put the view's end past
    that of the tensor it reads. No call reaches that far, but the runtime refuses to load the method.
    """
    grew = False
    for plan in emitted.plans:
        for tensor in (value.val for value in plan.values if isinstance(value.val, Tensor)):
            if (
                place := tensor.allocation_info
            ) and tensor.shape_dynamism == TensorShapeDynamism.DYNAMIC_BOUND:
                size = math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize
                if place.memory_offset + size > plan.non_const_buffer_sizes[place.memory_id]:
                    plan.non_const_buffer_sizes[place.memory_id], grew = place.memory_offset + size, True
    return grew


def pad_state_arena(emitted: Emitted) -> bool:
    """Leave room after the last buffer.

    Upstream fault: a delegate's vector loads read past the end of a tensor, and only the arena of
    activations has room for that.
    """
    if emitted.state_users:
        grow_state_arena(emitted, _OVERREAD)
    return bool(emitted.state_users)


def require_shared_arenas(emitted: Emitted) -> bool:
    """Make the methods that share state fail to load, unless the loader gives them the same memory.

    Upstream fault: a loader that shares no arena silently gives each method a state of its own. One that
    shares takes the largest size that any method declares, so all but one declare a size that is too small.
    """
    sharers = {method for users in emitted.state_users.values() if len(users) > 1 for method in users}
    for plan in [plan for plan in emitted.plans if plan.name in sharers][1:]:
        plan.non_const_buffer_sizes[STATE_ARENA] = _TOO_SMALL
    return bool(sharers)


def grow_state_arena(emitted: Emitted, size: int) -> int:
    """Add bytes to the end of the arena of state, and return their offset, which is a multiple of eight."""
    end = emitted.plans[0].non_const_buffer_sizes[STATE_ARENA]
    offset = end + -end % 8
    for plan in emitted.plans:
        plan.non_const_buffer_sizes[STATE_ARENA] = offset + size
    return offset


def planned_bytes(program: Program) -> int:
    """Return the memory that is enough for any method, with each arena at its largest."""
    arenas = (plan.non_const_buffer_sizes for plan in program.execution_plan)
    return sum(map(max, itertools.zip_longest(*arenas, fillvalue=0)))
