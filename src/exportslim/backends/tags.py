"""The tags by which a partitioner says which delegate takes each node."""

from torch.fx import Node

from exportslim.graph.nodes import is_higher_order

TAG = "delegation_tag"


def is_written_in_place(buffer: Node) -> bool:
    """Whether a delegate's own operator writes the buffer where it lies, so that the delegate must own it."""
    return any(
        TAG in user.meta and is_higher_order(user) and "auto_functionalized" in user.name
        for user in buffer.users
    )
