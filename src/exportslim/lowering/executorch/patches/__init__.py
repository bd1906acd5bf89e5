"""Corrections to the program that ExecuTorch emitted. Each names the upstream fault that it mends.

A patch returns whether it changed anything. ``tests/lowering/executorch/test_patches.py`` notices when one
is no longer needed.
"""

from exportslim.lowering.executorch.patches.arenas import (
    make_room_for_views,
    pad_state_arena,
    require_shared_arenas,
)
from exportslim.lowering.executorch.patches.carries import resize_carries
from exportslim.lowering.executorch.patches.named_state import repair_named_state
from exportslim.lowering.executorch.patches.prologue import start_state
from exportslim.lowering.executorch.patches.routed_calls import expand_routed_calls
from exportslim.lowering.executorch.patches.while_loops import close_loops

PATCHES = [
    close_loops,
    resize_carries,
    expand_routed_calls,
    make_room_for_views,
    repair_named_state,
    start_state,
    pad_state_arena,
    require_shared_arenas,
]
