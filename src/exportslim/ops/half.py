"""Weights that are stored in 16 bits, and computed with in float32."""

import torch
from torch.fx import Node

from exportslim.graph.nodes import dtype_of, is_tensor, name_of, rank_of, source_of
from exportslim.ops.families import CONVOLUTIONS, COPIES, MATMULS, PERMUTES, SLICES, is_reshape

HALVES = (torch.float16, torch.bfloat16)
LOOKUPS = frozenset({"embedding", "index", "index_select"})
# With this in a float32 weight's custom metadata, a backend may store it in 16 bits, as the model did.
MAY_BE_HALF = "exportslim_may_be_half"

_LAYERS = {*CONVOLUTIONS, *MATMULS, *LOOKUPS, "linear", "einsum", "_grouped_mm", "conv_transpose2d"}
_LEAST_ROW = 2.0**-12  # Float16 rounds a small number by 2**-25 at most, which such a row does not notice.


def is_widening(node: Node) -> bool:
    """Return whether the call casts 16-bit floats to float32, which is exact."""
    is_cast = name_of(node) in COPIES and is_tensor(node) and dtype_of(node) == torch.float32
    return is_cast and dtype_of(source_of(node)) in HALVES


def widens_for_a_layer(node: Node) -> bool:
    """Return whether the call widens a matrix or a filter that a layer reads. Folding it would double it."""
    return is_widening(node) and rank_of(node) >= 2 and _feeds_a_layer(node)


def fits_float16(weight: torch.Tensor, axis: int = 0) -> bool:
    """Return whether float16 has the range for each channel of a weight. The channels lie along an axis."""
    others = [dim for dim in range(weight.dim()) if dim != axis]
    largest = torch.maximum(weight.amax(others), -weight.amin(others)).float()
    is_within = (largest >= _LEAST_ROW) & (largest <= torch.finfo(torch.float16).max)
    return weight.dtype == torch.float16 or bool((is_within | (largest == 0)).all())


def _feeds_a_layer(x: Node) -> bool:
    return any(
        name_of(user).rpartition("::")[2] in _LAYERS
        or ((is_reshape(user) or name_of(user) in PERMUTES | SLICES) and _feeds_a_layer(user))
        for user in x.users
    )
