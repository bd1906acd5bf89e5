"""The calls to make in place of those that run into a limit of their kernel.

A repair takes the operator and the call's arguments by name. It applies even where a later release has lifted
the limit, since the file may meet an older runtime.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, operator_of
from exportslim.graph.private import tree_map_only
from exportslim.lowering.kernels import limits
from exportslim.lowering.kernels.limits import Given, Limit
from exportslim.lowering.legalize.rules import pooling, volumes
from exportslim.lowering.legalize.rules.registry import Function, Operands, RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import at_least_single, padded


def by_name(_: Editor, node: Node) -> Operands:
    return (operator_of(node), arguments(node)), {}


def repairs(*faults: Limit) -> Callable[[Function], Function]:
    def register(repair: Function) -> Function:
        for limit in faults:
            legalizes(
                *limit.operators.split(), kind=RuleKind.REPAIR, matches=limit.is_met_by, operands=by_name
            )(repair)
        return repair

    return register


def _like(results: Any, models: Any) -> Any:
    """Return results in the dtypes and shapes that the original call gives."""
    if isinstance(models, Tensor):
        return results.to(models.dtype).reshape(models.shape)
    return [_like(result, model) for result, model in zip(results, models, strict=True)]


@repairs(limits.RANK_ZERO)
def _as_vector(operator: Any, given: Given) -> Any:
    return _like(operator(**given | {"self": given["self"].reshape(1)}), operator(**given))


@repairs(limits.EMPTY_SUM)
def _empty_product(operator: Any, given: Given) -> Tensor:
    zeros = operator(**given)
    zeros = torch.zeros(zeros.shape, dtype=zeros.dtype)
    return zeros + given["self"] * given["beta"] if given.get("beta") else zeros


@repairs(limits.EMPTY_AXIS)
def _with_a_spare_element(operator: Any, given: Given) -> Tensor:
    return operator(**given | {"self": padded(given["self"], given["dim"], 0, 1)})


@repairs(limits.SHORT_INDEX)
def _with_long_index(operator: Any, given: Given) -> Tensor:
    return operator(**given | {"index": given["index"].long()})


@repairs(limits.PROMOTION, limits.PROMOTION_BY_NUMBER)
def _promoted(operator: Any, given: Given) -> Tensor:
    dtype = torch.result_type(given["self"], given["other"])
    return operator(**tree_map_only(Tensor, lambda x: x.to(dtype), given))


@repairs(limits.HALF_NORM, limits.HALF_SUM, limits.HALF_NUMBER)
def _in_single_precision(operator: Any, given: Given) -> Any:
    wide = tree_map_only(Tensor, at_least_single, given) | ({"dtype": None} if "dtype" in given else {})
    return _like(operator(**wide), operator(**given))


@repairs(limits.HALF_RANGE, limits.BFLOAT_CONVERSION)
def _converted_in_single_precision(operator: Any, given: Given) -> Any:
    wide = {name: torch.float32 for name in ("out_dtype", "output_dtype") if name in given}
    source = given["input"].float() if given["input"].is_floating_point() else given["input"]
    return _like(operator(**given | wide | {"input": source}), operator(**given))


@repairs(limits.DOUBLE_SOFTMAX)
def _log_softmax(operator: Any, given: Given) -> Tensor:
    shifted = given["self"] - given["self"].amax(given["dim"], keepdim=True)
    return shifted - shifted.exp().sum(given["dim"], keepdim=True).log()


@repairs(limits.MIXED_DTYPES)
def _in_result_dtype(operator: Any, given: Given) -> Tensor:
    dtype = operator(**given).dtype
    return operator(**tree_map_only(Tensor, lambda x: x.to(dtype), given))


@repairs(limits.WIDE_BOUND)
def _with_bounds_in_range(operator: Any, given: Given) -> Tensor:
    return operator(**given | limits.bounds_outside_dtype(given))


@repairs(limits.WIDE_NUMBER)
def _rounded_number(operator: Any, given: Given) -> Tensor:
    return torch.full([], given["s"], dtype=torch.float32).to(given["dtype"])


@repairs(limits.NON_BLOCKING)
def _blocking(operator: Any, given: Given) -> Tensor:
    return operator(**given | {"non_blocking": False})


@repairs(limits.BOOL_RANGE)
def _with_numbers(operator: Any, given: Given) -> Tensor:
    return operator(
        **{name: int(x) if isinstance(x, bool) and name != "pin_memory" else x for name, x in given.items()}
    )


@repairs(limits.NEGATIVE_PAD)
def _cut_then_padded(operator: Any, given: Given) -> Any:
    x, amounts = given["self"], given["pad"]
    if not sizes.is_static(*amounts):
        return NotImplemented
    for axis in range(len(amounts) // 2):
        before, after = amounts[2 * axis : 2 * axis + 2]
        x = padded(x, -1 - axis, max(before, 0), max(after, 0), given["value"])
        x = padded(x, -1 - axis, min(before, 0), min(after, 0))
    return x.clone()


@repairs(limits.VOLUMES)
def _as_images(operator: Any, given: Given) -> Tensor:
    return volumes.convolution(*given.values())


@repairs(limits.UNUSED_ADDEND)
def _product_alone(operator: Any, given: Given) -> Tensor:
    return given["mat1"] @ given["mat2"] * given["alpha"]


@repairs(limits.ALPHA)
def _scaled_first(operator: Any, given: Given) -> Tensor:
    other = given["other"].to(operator(**given).dtype)
    return operator(given["self"], other * given["alpha"])


def _as_tensors(given: Given) -> list[Tensor]:
    dtype, operands = limits.common_dtype(given), list(given.values())[:2]
    return [x.to(dtype) if isinstance(x, Tensor) else torch.full([], x, dtype=dtype) for x in operands]


@repairs(limits.REMAINDER_SIGN)
def _floored_remainder(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    return x - x.div(divisor, rounding_mode="floor") * divisor


@repairs(limits.DOUBLE_REMAINDER)
def _remainder_by_fmod(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    rest = x.fmod(divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@repairs(limits.LONG_QUOTIENT)
def _truncated_quotient(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    floored = x.div(divisor, rounding_mode="floor")
    return floored + ((floored < 0) & (floored * divisor != x))


@repairs(limits.LONG_FMOD)
def _truncated_remainder(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    return x - _truncated_quotient(operator, given) * divisor


@repairs(limits.LONG_POWER)
def _by_squaring(operator: Any, given: Given) -> Tensor:
    """Beyond 63, only a base of 1, 0 or -1 does not overflow, and for those the parity is enough."""
    base, exponent = _as_tensors(given)
    if isinstance(number := given["exponent"], int) and 0 < number < 64:
        factors = [base := base * base if bit else base for bit in range(number.bit_length())]
        return functools.reduce(torch.mul, [x for bit, x in enumerate(factors) if number >> bit & 1]).clone()
    result = torch.where((exponent < 0) & (base.abs() != 1), 0, torch.ones_like(base))
    exponent = torch.where(exponent > 63, 64 + (exponent & 1), exponent)
    for bit in range(7):
        result, base = torch.where(exponent & (1 << bit) != 0, result * base, result), base * base
    return result


@repairs(limits.LONG_ROUNDING)
def _already_whole(operator: Any, given: Given) -> Tensor:
    return given["self"].clone()


@repairs(limits.UNROUNDED_NUMBER)
def _with_the_number_rounded(operator: Any, given: Given) -> Tensor:
    return operator(given["self"], limits.rounded_to(given["self"].dtype, given["other"]))


@repairs(limits.POOLED_NAN)
def _by_gathered_windows(operator: Any, given: Given) -> Any:
    return pooling.max_pool2d_with_indices(*given.values())


@repairs(limits.SIGN_OF_NAN)
def _sign(operator: Any, given: Given) -> Tensor:
    x = given["self"]
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@repairs(limits.ABS_OF_ZERO)
def _magnitude(operator: Any, given: Given) -> Tensor:
    return torch.maximum(given["self"], -given["self"]) + 0.0


@repairs(limits.NEGATIVE_ZERO)
def _negated_zeros(operator: Any, given: Given) -> Tensor:
    if "pad" in given:
        x, amounts = given["self"], given["pad"]
        return operator(x * -1, amounts) * -1 if x.is_floating_point() else operator(x, amounts)
    zeros = operator(**given | {"fill_value" if "fill_value" in given else "s": 0.0})
    return zeros * -1 if zeros.is_floating_point() else zeros
