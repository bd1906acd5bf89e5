"""Calls that a kernel of the runtime refuses, gets wrong or crashes on, each with the call to make instead.

``python -m tests.lowering.sweep`` runs PyTorch's operator samples against this list. A limit that a later
release lifts is still worked around, since the file may meet an older runtime.
"""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, guard_or_true
from torch.utils._pytree import tree_leaves, tree_map_only

from exportslim.graph import private, sizes
from exportslim.graph.nodes import arguments, name_of, operator_of, tensors_of, value_of
from exportslim.lowering.legalize.rules import volumes
from exportslim.lowering.legalize.rules.tensors import at_least_single, padded

aten = torch.ops.aten

Given: TypeAlias = dict[str, Any]  # a call's arguments by name, with fake tensors for nodes
Repair: TypeAlias = Callable[[Any, Given], Any]

_HALVES = (torch.float16, torch.bfloat16)
_REDUCTIONS = "sum mean prod cumsum var var_mean amax amin max min argmax argmin any"
_NORMS = "native_layer_norm native_group_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
_COMPARISONS = "eq ne lt le gt ge"
_IN_DOUBLE = "rounds large integers to double"


@dataclass(frozen=True)
class Limit:
    reason: str  # completes "Its kernel ..."
    applies: Callable[[Given], Any]
    repair: Repair
    lifted_in: tuple[int, int] | None


_LIMITS: dict[str, list[Limit]] = defaultdict(list)


def limits_on(node: Node) -> Iterator[Limit]:
    """Yield the limits that a call runs into."""
    if name_of(node) in _LIMITS and tensors_of(node) and operator_of(node):
        given: Any = map_arg(arguments(node), value_of)
        yield from (limit for limit in _LIMITS[name_of(node)] if limit.applies(given))


def _limit(
    names: str, reason: str, applies: Callable[[Given], Any], lifted_in: tuple[int, int] | None = None
) -> Callable[[Repair], Repair]:
    def register(repair: Repair) -> Repair:
        for name in names.split():
            _LIMITS[name].append(Limit(reason, applies, repair, lifted_in))
        return repair

    return register


def _tensors(given: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]


def _first(given: Given) -> Tensor:
    return _tensors(given)[0]


def _like(results: Any, models: Any) -> Any:
    """Return results in the dtypes and shapes that the original call gives."""
    if isinstance(models, Tensor):
        return results.to(models.dtype).reshape(models.shape)
    return [_like(result, model) for result, model in zip(results, models, strict=True)]


# ---- ranks and empty tensors


@_limit(_REDUCTIONS, "fails on a tensor of rank 0", lambda given: _first(given).dim() == 0)
def _as_vector(operator: Any, given: Given) -> Any:
    return _like(operator(**given | {"self": given["self"].reshape(1)}), operator(**given))


def _has_empty_operand(given: Given) -> bool:
    return any(sizes.is_empty(x.shape) for x in _tensors(given))


@_limit("mm bmm addmm", "leaves its result unwritten when it has nothing to sum", _has_empty_operand)
def _empty_product(operator: Any, given: Given) -> Tensor:
    zeros = operator(**given)
    zeros = torch.zeros(zeros.shape, dtype=zeros.dtype)
    return zeros + given["self"] * given["beta"] if given.get("beta") else zeros


def _depends_on_data(size: Any) -> bool:
    return not isinstance(size, int) and bool(free_unbacked_symbols(size))


def _may_index_an_empty_axis(given: Given) -> bool:
    extent: Any = given["self"].shape[given["dim"]] if given["self"].dim() else 1
    if not _depends_on_data(extent):
        return False
    # Its recorded range is no guide, since some operators declare two results or more and give none.
    expression = private.expression_of(extent)
    return bool(expression.subs(dict.fromkeys(expression.free_symbols, 0)) <= 0)


@_limit("index_select", "fails on an empty axis", _may_index_an_empty_axis)
def _with_a_spare_element(operator: Any, given: Given) -> Tensor:
    return operator(**given | {"self": padded(given["self"], given["dim"], 0, 1)})


def _mask_is_larger(given: Given) -> bool:
    return not sizes.same_shape(
        given["self"].shape, torch.broadcast_shapes(*(x.shape for x in _tensors(given)))
    )


@_limit("masked_select", "is given too little memory when the mask is the larger operand", _mask_is_larger)
def _no_repair(operator: Any, given: Given) -> Any:
    return NotImplemented  # export has put the wrong bound into the program's own assertions


# ---- dtypes


@_limit(
    "gather scatter scatter_add",
    "takes only int64 indices",
    lambda given: given["index"].dtype != torch.int64,
)
def _with_long_index(operator: Any, given: Given) -> Tensor:
    return operator(**given | {"index": given["index"].long()})


def _is_half(given: Given) -> bool:
    return _first(given).dtype in _HALVES and given.get("dtype") in (None, *_HALVES)


@_limit(f"{_NORMS} grid_sampler_2d", "computes in half precision", _is_half)
@_limit("cumsum var var_mean avg_pool2d convolution", "accumulates in half precision", _is_half, (1, 6))
def _in_single_precision(operator: Any, given: Given) -> Any:
    wide = tree_map_only(Tensor, at_least_single, given) | ({"dtype": None} if "dtype" in given else {})
    return _like(operator(**wide), operator(**given))


@_limit("_log_softmax", "takes no double", lambda given: given["self"].dtype is torch.float64, (1, 6))
def _log_softmax(operator: Any, given: Given) -> Tensor:
    shifted = given["self"] - given["self"].amax(given["dim"], keepdim=True)
    return shifted - shifted.exp().sum(given["dim"], keepdim=True).log()


def _narrows_an_operand(given: Given) -> bool:
    """Eager first converts an operand of rank 0 to the other's dtype, and the kernel does not."""
    a, b = _tensor_and_other(given)
    if not isinstance(b, Tensor) or a.dtype == b.dtype or a.is_floating_point() or b.is_floating_point():
        return False
    return torch.result_type(a, b) != torch.promote_types(a.dtype, b.dtype)


@_limit(
    f"{_COMPARISONS} maximum minimum fmod remainder", "promotes its operands otherwise", _narrows_an_operand
)
def _promoted(operator: Any, given: Given) -> Tensor:
    dtype = torch.result_type(given["self"], given["other"])
    return operator(**tree_map_only(Tensor, lambda x: x.to(dtype), given))


def _tensor_and_other(given: Given) -> tuple[Tensor, Any]:
    a, b = given["self"], given["other"]
    return (a, b) if isinstance(a, Tensor) else (b, a)


def _widens_by_a_number(given: Given) -> bool:
    x, other = _tensor_and_other(given)
    return (
        isinstance(other, int | float)
        and not x.is_floating_point()
        and torch.result_type(x, other) != x.dtype
    )


@_limit("add sub", "does not promote a tensor for a number", _widens_by_a_number)
def _widened_for_number(operator: Any, given: Given) -> Tensor:
    return _promoted(operator, given)


def _loses_a_number(given: Given) -> bool:
    x, other = _tensor_and_other(given)
    if x.dtype not in _HALVES or not isinstance(other, int | float):
        return False
    return other != 0 and not torch.finfo(x.dtype).tiny <= abs(other) <= torch.finfo(x.dtype).max


_limit("add sub mul div", "rounds a number to half precision first", _loses_a_number)(_in_single_precision)


@_limit(
    "cat slice_scatter", "takes only one dtype", lambda given: len({x.dtype for x in _tensors(given)}) > 1
)
def _in_result_dtype(operator: Any, given: Given) -> Tensor:
    dtype = operator(**given).dtype
    return operator(**tree_map_only(Tensor, lambda x: x.to(dtype), given))


def _integer_bounds(given: Given) -> Given:
    """Return the bounds of a clamp that lie outside its integer dtype, moved to the dtype's ends."""
    x = given["self"]
    bounds = {name: value for name, value in given.items() if isinstance(value, int | float)}
    if (
        x.is_floating_point()
        or x.dtype is torch.bool
        or any(isinstance(given.get(n), float) for n in ("min", "max"))
    ):
        return {}
    low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return {name: min(max(value, low), high) for name, value in bounds.items() if not low <= value <= high}


@_limit("clamp hardtanh", "refuses a bound outside its dtype", _integer_bounds)
def _with_bounds_in_range(operator: Any, given: Given) -> Tensor:
    return operator(**given | _integer_bounds(given))


def _overflows(given: Given) -> bool:
    value, dtype = given["s"], given["dtype"]
    return dtype in _HALVES and isinstance(value, int | float) and abs(value) > torch.finfo(dtype).max


@_limit("scalar_tensor", "refuses a number outside its dtype", _overflows)
def _rounded_number(operator: Any, given: Given) -> Tensor:
    return torch.full([], given["s"], dtype=torch.float32).to(given["dtype"])


# ---- arguments


@_limit("_to_copy copy", "refuses non_blocking", lambda given: given["non_blocking"])
def _blocking(operator: Any, given: Given) -> Tensor:
    return operator(**given | {"non_blocking": False})


@_limit(
    "arange",
    "takes no bool",
    lambda given: any(isinstance(given.get(n), bool) for n in ("start", "end", "step")),
)
def _with_numbers(operator: Any, given: Given) -> Tensor:
    return operator(
        **{name: int(x) if isinstance(x, bool) and name != "pin_memory" else x for name, x in given.items()}
    )


def _cuts(given: Given) -> bool:
    return any(isinstance(amount, int) and amount < 0 for amount in given["pad"])


@_limit("constant_pad_nd", "takes no negative amount", _cuts, (1, 6))
def _cut_then_padded(operator: Any, given: Given) -> Any:
    x, amounts = given["self"], given["pad"]
    if not sizes.is_static(*amounts):
        return NotImplemented
    for axis in range(len(amounts) // 2):
        before, after = amounts[2 * axis : 2 * axis + 2]
        x = padded(x, -1 - axis, max(before, 0), max(after, 0), given["value"])
        x = padded(x, -1 - axis, min(before, 0), min(after, 0))
    return x.clone()


@_limit("convolution", "takes no volumes", lambda given: given["input"].dim() == 5, (1, 6))
def _as_images(operator: Any, given: Given) -> Tensor:
    return volumes.convolution(*given.values())


@_limit("addmm", "reads its addend when beta is 0", lambda given: given["beta"] == 0, (1, 6))
def _product_alone(operator: Any, given: Given) -> Tensor:
    return given["mat1"] @ given["mat2"] * given["alpha"]


def _is_undecided(*claims: Any) -> bool:
    """Whether one of the claims depends on data, beyond what the program's own checks say."""
    on_data = [claim for claim in claims if _depends_on_data(claim)]
    return any(guard_or_true(claim) and not guard_or_false(claim) for claim in on_data)


def _may_overrun(given: Given) -> bool:
    """Whether data decides how the bounds meet the axis, as in ``kept[:100]`` and ``x[: count.item()]``."""
    extent, (start, stop) = given["self"].shape[given["dim"]], _bounds_of(given)
    if not any(map(_depends_on_data, (extent, start, stop))):
        return False
    if _is_undecided(start < 0, stop < 0):
        return True
    start, stop = (bound + extent if sizes.at_most(bound, -1) else bound for bound in (start, stop))
    return _is_undecided(start < 0, start > extent, stop < start, stop > extent)


def _bounds_of(given: Given) -> tuple[Any, Any]:
    x, dim, start, stop, _ = given.values()
    is_open = stop is None or sizes.same(stop, sys.maxsize)
    return 0 if start is None else start, x.shape[dim] if is_open else stop


def _from_start(index: Any, extent: sizes.Size) -> Any:
    """Return a position that may count from the end as one that does not, without a branch."""
    return index + extent * torch.sym_min(torch.sym_max(-index, 0), 1)


@_limit("slice", "cannot be planned where data decides its bounds", _may_overrun)
def _sliced_by_index(operator: Any, given: Given) -> Tensor:
    x, dim, step = given["self"], given["dim"], given["step"]
    first, last = (
        torch.sym_max(torch.sym_min(_from_start(bound, x.shape[dim]), x.shape[dim]), 0)
        for bound in _bounds_of(given)
    )
    count = (torch.sym_max(last - first, 0) + step - 1) // step
    return x.index_select(dim, torch.arange(count) * step + first)


@_limit(
    "select", "cannot be planned where data decides its sign", lambda given: _is_undecided(given["index"] < 0)
)
def _selected_by_index(operator: Any, given: Given) -> Tensor:
    x, dim, index = given.values()
    return x.index_select(dim, torch.full([1], _from_start(index, x.shape[dim]))).squeeze(dim)


def _scales_a_tensor(given: Given) -> bool:
    return isinstance(given.get("other"), Tensor) and guard_or_true(given.get("alpha", 1) != 1)


@_limit("add", "scales the wrong operand if the first has one element", _scales_a_tensor)
def _scaled_first(operator: Any, given: Given) -> Tensor:
    other = given["other"].to(operator(**given).dtype)
    return operator(given["self"], other * given["alpha"])


# ---- results


def _is_on_signed_integers(given: Given) -> bool:
    dtype = torch.result_type(*list(given.values())[:2])
    return dtype.is_signed and not dtype.is_floating_point


def _is_on_longs(given: Given) -> bool:
    return torch.result_type(*list(given.values())[:2]) is torch.int64


def _as_tensors(given: Given) -> list[Tensor]:
    dtype = torch.result_type(*(operands := list(given.values())[:2]))
    return [x.to(dtype) if isinstance(x, Tensor) else torch.full([], x, dtype=dtype) for x in operands]


@_limit("remainder", "gives an integer the sign of the dividend", _is_on_signed_integers)
def _floored_remainder(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    return x - x.div(divisor, rounding_mode="floor") * divisor


@_limit("div", _IN_DOUBLE, lambda given: given.get("rounding_mode") == "trunc" and _is_on_longs(given))
def _truncated_quotient(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    floored = x.div(divisor, rounding_mode="floor")
    return floored + ((floored < 0) & (floored * divisor != x))


@_limit("fmod", _IN_DOUBLE, _is_on_longs)
def _truncated_remainder(operator: Any, given: Given) -> Tensor:
    x, divisor = _as_tensors(given)
    return x - _truncated_quotient(operator, given) * divisor


@_limit("pow", _IN_DOUBLE, _is_on_signed_integers)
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


@_limit("floor ceil trunc", _IN_DOUBLE, lambda given: given["self"].dtype is torch.int64)
def _already_whole(operator: Any, given: Given) -> Tensor:
    return given["self"].clone()


@_limit("sign", "gives NaN for NaN", lambda given: given["self"].is_floating_point())
def _sign(operator: Any, given: Given) -> Tensor:
    x = given["self"]
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@functools.cache
def repair_of(limit: Limit, operator: Any) -> Callable[..., Any]:
    """Return the repair as a rule that takes the call's arguments by name."""
    return lambda given: limit.repair(operator, dict(given))


# ---- the sign of zero


@_limit("abs", "keeps the sign of a negative zero", lambda given: _first(given).is_floating_point())
def _magnitude(operator: Any, given: Given) -> Tensor:
    return torch.maximum(given["self"], -given["self"]) + 0.0


def _fills_with_negative_zero(given: Given) -> bool:
    value = given.get("fill_value", given.get("s"))
    return isinstance(value, float) and value == 0 and math.copysign(1, value) < 0


@_limit("full full_like scalar_tensor", "gets 0.0 from the file for -0.0", _fills_with_negative_zero)
def _negated_zeros(operator: Any, given: Given) -> Tensor:
    zeros = operator(**given | {"fill_value" if "fill_value" in given else "s": 0.0})
    return zeros * -1 if zeros.is_floating_point() else zeros
