"""Choosing how a written buffer is stored, where no caller can see it.

Each rewrite is decided for all the methods at once, since they share the buffer.
"""

from exportslim.lowering.state.storage.order import with_state_permuted
from exportslim.lowering.state.storage.parts import with_state_split
from exportslim.lowering.state.storage.rows import with_state_in_rows

__all__ = ["with_state_in_rows", "with_state_permuted", "with_state_split"]
