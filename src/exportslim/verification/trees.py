"""Nested arguments and results. torch has no public name for the module that flattens them."""

from typing import Any

from torch.utils import _pytree


def leaves_of(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def named_leaves(stem: str, tree: Any) -> dict[str, Any]:
    """Return each leaf under a name such as ``output['logits'][0]``."""
    return {stem + _pytree.keystr(path): leaf for path, leaf in _pytree.tree_leaves_with_path(tree)}


def leaves_if_shaped_like(spec: Any, tree: Any) -> list[Any] | None:
    """Return the leaves in the spec's order, whatever the order of the tree's keys, or None."""
    try:
        leaves = spec.flatten_up_to(tree)
    except ValueError:
        return None
    return leaves if all(map(_pytree.tree_is_leaf, leaves)) else None


def containers_of(spec: Any) -> list[str]:
    """Return the name of each container's type, outermost first."""
    if spec.is_leaf():
        return []
    own = spec.type.__name__.removeprefix("immutable_")  # as FX calls its lists and dicts
    return [own, *(name for child in spec.children() for name in containers_of(child))]


def spec_of_tuple(length: int) -> Any:
    return _pytree.tree_structure((0,) * length)
