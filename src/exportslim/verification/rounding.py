"""Making a module round differently, to learn how much its results depend on rounding.

No fixed tolerance suits both ``x + 1`` and thirty layers of bfloat16. So each operator that does
arithmetic has its result moved by about its last place, at random (Monte Carlo arithmetic), and
what that does to the outputs is the measure of honest error. Movement is left exact.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportslim.graph import private
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.nodes import name_of, operator_of, source_of, tensors_of
from exportslim.ops.effects import written_by
from exportslim.ops.qdq import is_dequantize
from exportslim.ops.work import work_of
from exportslim.verification.distance import is_coarse, is_inexact
from exportslim.verification.exactness import defines_sign_of_zero, only_moves
from exportslim.verification.instance import Hook, Instance

# An error is rounding if it is within this factor of what disturbed runs show.
MARGIN = 3
# Float32 kernels sum in other orders and approximate functions; half precision only rounds.
_ULPS, _COARSE_ULPS = 8, 1
# Integer kernels land on the neighbouring level for about this share of elements, at most.
_SHARE_REQUANTIZED = 1 / 16
# A range that is wider by up to this share has its outer levels elsewhere, and is hardly coarser.
_WIDENING = 1 / 32
# These subtract a mean, so equal numbers leave nothing but rounding.
_CENTERING_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")
# After this many trips an operator is exact again, so that a loop which waits for convergence ends.
_TRIPS = 1000


def round_differently(instance: Instance, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    instance.add_hooks(lambda node: _disturber(node, generator))


def flip_undefined_zeros(instance: Instance, seed: int) -> None:
    """Give a random sign to each zero whose sign depends on the kernel."""
    generator = torch.Generator().manual_seed(seed)

    def hook_for(node: Node) -> Hook | None:
        def flip(result: Any, operands: list[Any]) -> None:
            floats = [x for x in _dense(operands) if x.is_floating_point()]
            if not defines_sign_of_zero(node, any(((x == 0) & x.float().signbit()).any() for x in floats)):
                for tensor in filter(is_inexact, _own_results(node, result, operands)):
                    is_chosen = torch.rand(tensor.shape, generator=generator).to(tensor.device) < 0.5
                    tensor.copy_(torch.where(is_chosen & (tensor == 0), -tensor, tensor))

        return flip if operator_of(node) else None

    instance.add_hooks(hook_for)


def rounds_coarsely(module: GraphModule) -> bool:
    """Whether anything is computed in half precision or quantized."""
    nodes = nodes_at_any_depth(module)
    return any(_quantizes(n) or any(is_coarse(t.dtype) for t in tensors_of(n)) for n in nodes)


def _quantizes(node: Node) -> bool:
    return name_of(node).rpartition("::")[2].startswith(("quantize", "requantize", "fake_quantize"))


def _dequantizes_a_weight(node: Node) -> bool:
    """The sum that reads such a weight is disturbed, and disturbing every weight too would take longest."""
    is_stored = is_dequantize(node) and source_of(node).op == "placeholder"
    return is_stored and all(name_of(user) == "linear" and user.args[0] is not node for user in node.users)


def _chooses_one_range(node: Node) -> bool:
    """A kernel may take a range for each row in place of this one, and round every value to other levels."""
    return name_of(node) == "quantized_decomposed::choose_qparams"


def _reads_one_range(node: Node) -> bool:
    return any(_chooses_one_range(x) for part in node.all_input_nodes[1:] for x in part.all_input_nodes)


def _disturber(node: Node, generator: torch.Generator) -> Hook | None:
    if _chooses_one_range(node):
        return lambda result, _: result[0].mul_(1 + _WIDENING * torch.rand((), generator=generator))
    if (work := work_of(node)) is None or only_moves(node) or _dequantizes_a_weight(node):
        return None
    sums, trips = work.arithmetic > work.elements, iter(range(_TRIPS))
    quantizes = _quantizes(node) and not _reads_one_range(node)

    def disturb(result: Any, operands: list[Any]) -> None:
        if next(trips, None) is None:
            return
        for tensor in _own_results(node, result, operands):
            if name_of(node).endswith(_CENTERING_NORMS) and _is_all_rounding(tensor):
                tensor.add_(_noise(tensor, generator).to(tensor.dtype))
            elif is_inexact(tensor):
                _move_last_places(tensor, sums, generator)
            elif quantizes:
                _move_levels(tensor, generator)

    return disturb


def _own_results(node: Node, result: Any, operands: list[Any]) -> list[torch.Tensor]:
    """Return the tensors that the call wrote, without those that it only hands back."""
    borrowed = set() if written_by(node) else {private.storage_id(x) for x in _dense(operands)}
    return [x for x in _dense(result) if private.storage_id(x) not in borrowed and 0 not in x.stride()]


def _dense(values: Any) -> list[torch.Tensor]:
    listed = values if isinstance(values, list | tuple) else [values]
    return [x for x in listed if isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel()]


def _move_last_places(tensor: torch.Tensor, sums: bool, generator: torch.Generator) -> None:
    values = tensor.float() if is_coarse(tensor.dtype) else tensor
    # Whole numbers are masks and positions, which are exact and which feed comparisons.
    if not values.is_complex() and torch.equal(values, values.round()):
        return
    limits = torch.finfo(tensor.dtype)
    magnitudes = values.abs().nan_to_num(nan=0, posinf=0)
    magnitudes[magnitudes > limits.max / 4] = 0
    if sums:  # the error of a sum goes by its terms, however much they cancel
        magnitudes += magnitudes.mean()
    noise = _noise(tensor, generator)
    tensor.copy_(torch.where(magnitudes > 0, values + noise * magnitudes, values))  # a zero keeps its sign


def _step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_COARSE_ULPS if is_coarse(dtype) else _ULPS)


def _noise(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a relative error for each element."""
    step = _step(like.dtype)
    return torch.empty(like.shape).uniform_(-step, step, generator=generator).to(like.device)


def _is_all_rounding(normalized: torch.Tensor) -> bool:
    """The norm of equal numbers is what rounding leaves of their difference, on a scale of one."""
    return normalized.is_floating_point() and bool((normalized.abs() < _step(normalized.dtype)).all())


def _move_levels(tensor: torch.Tensor, generator: torch.Generator) -> None:
    draws = torch.rand(tensor.shape, generator=generator).to(tensor.device) - 0.5
    share = max(_SHARE_REQUANTIZED, 1 / tensor.numel())
    steps = draws.sign().long() * (draws.abs() < share / 2)
    limits = torch.iinfo(tensor.dtype)
    tensor.copy_((tensor.long() + steps).clamp(limits.min, limits.max))
