"""Running layers in float32 on weights that are stored in 16 bits, without a float32 copy of any.

Autograd would keep every widened weight until the backward pass. Here a block of rows is widened as it is
needed, in both passes.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, source_of
from exportslim.ops.families import PERMUTES
from exportslim.ops.half import HALVES, is_widening
from exportslim.quantization.layers import operands_of_layer, takes_weight_transposed

_WEIGHTS_AT_ONCE = 1 << 20


def widening_by_blocks(node: Node, args: tuple, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
    """A watcher that skips the cast of a weight, and has each layer that reads the weight make up for it."""
    if is_widening(node) and source_of(node).op == "placeholder" and _only_layers_read(node):
        return args[0]
    source, weight, bias = operands_of_layer(node)
    if weight is None or rank_of(weight) != 2:
        return run(args, kwargs)
    values = dict(zip((*node.args, *node.kwargs.values()), (*args, *kwargs.values()), strict=True))
    if values[weight].dtype not in HALVES or dtype_of(weight) in HALVES:
        return run(args, kwargs)
    if name_of(node) == "embedding":
        return run(args, kwargs).float()
    matrix = values[weight].t() if takes_weight_transposed(node) else values[weight]
    result = _BlockwiseLinear.apply(values[source], matrix)
    return result if bias is None else result + values[bias]


def _only_layers_read(weight: Node) -> bool:
    def reads_as_weight(user: Node) -> bool:
        roles = [operand is weight for operand in operands_of_layer(user)]
        return roles == [False, True, False] and all(
            arguments(user).get(x, 1) == 1 for x in ("alpha", "beta")
        )

    return rank_of(weight) == 2 and all(
        _only_layers_read(user) if name_of(user) in PERMUTES else reads_as_weight(user)
        for user in weight.users
    )


class _BlockwiseLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.rows = max(_WEIGHTS_AT_ONCE // max(weight.shape[1], 1), 1)
        context.blocks = weight.split(context.rows)
        return torch.cat([F.linear(x, block.float()) for block in context.blocks], -1)

    @staticmethod
    def backward(context: Any, at_result: Tensor) -> tuple[Any, None]:
        pairs = zip(at_result.split(context.rows, -1), context.blocks, strict=True)
        return sum(part @ block.float() for part, block in pairs), None
