"""Calls that a kernel of the runtime refuses, gets wrong or crashes on.

``legalize/rules/repairs.py`` has the calls to make in their place, and ``python -m tests.lowering.sweep``
runs PyTorch's operator samples against both.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from exportslim.graph import private, sizes
from exportslim.graph.nodes import arguments, name_of, tensors_of, value_of
from exportslim.graph.private import tree_leaves
from exportslim.lowering.private import outside_tracing
from exportslim.ops.identities import is_negative_zero

Given: TypeAlias = dict[str, Any]  # These are a call's arguments by name, with fake tensors for nodes.

_HALVES = (torch.float16, torch.bfloat16)
_REDUCTIONS = "sum mean prod cumsum var var_mean amax amin max min argmax argmin any"
_NORMS = "native_layer_norm native_group_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
_UNITS = ("tensor", "channel", "token")
_IN_DOUBLE = "rounds large integers to double"

_LIMITS: dict[str, list["Limit"]] = defaultdict(list)


@dataclass(frozen=True)
class Limit:
    """A fault that the kernels of some operators share. Making one adds it to the list of limits."""

    operators: str  # These are names with spaces between them.
    reason: str  # It completes the sentence "The kernel ...".
    applies: Callable[[Given], object]
    lifted_in: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for name in self.operators.split():
            _LIMITS[name].append(self)

    def is_met_by(self, node: Node) -> bool:
        given: Any = map_arg(arguments(node), value_of)
        return bool(tensors_of(node) and self.applies(given))


def limits_on(node: Node) -> Iterator[Limit]:
    """Yield the limits that a call runs into."""
    return (limit for limit in _LIMITS.get(name_of(node), ()) if limit.is_met_by(node))


def _tensors(given: Given) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]


def _tensor_and_other(given: Given) -> tuple[Tensor, Any]:
    a, b = given["self"], given["other"]
    return (a, b) if isinstance(a, Tensor) else (b, a)


def _has_empty_operand(given: Given) -> bool:
    return any(sizes.is_empty(x.shape) for x in _tensors(given))


def _may_index_an_empty_axis(given: Given) -> bool:
    extent: Any = given["self"].shape[given["dim"]] if given["self"].dim() else 1
    if not sizes.depends_on_data(extent):
        return False
    # Its recorded range is no guide, since some operators declare two results or more and give none.
    expression = private.expression_of(extent)
    return bool(expression.subs(dict.fromkeys(expression.free_symbols, 0)) <= 0)


def _mask_is_larger(given: Given) -> bool:
    whole = torch.broadcast_shapes(*(x.shape for x in _tensors(given)))
    return not sizes.same_shape(given["self"].shape, whole)


def _is_half(given: Given) -> bool:
    return _tensors(given)[0].dtype in _HALVES and given.get("dtype") in (None, *_HALVES)


def _is_half_input(given: Given) -> bool:
    return given["input"].dtype in _HALVES


def _quantized(names: str) -> str:
    return " ".join(f"quantized_decomposed::{name}" for name in names.split())


def _compares_with_a_finer_number(given: Given) -> bool:
    x, number = given["self"], given["other"]
    if not isinstance(number, int | float) or not isinstance(x, Tensor) or x.dtype not in _HALVES:
        return False
    return not math.isnan(number) and rounded_to(x.dtype, number) != number


def rounded_to(dtype: torch.dtype, number: float) -> float:
    with outside_tracing():
        return torch.tensor(float(number), dtype=torch.float32).to(dtype).item()


def _narrows_an_operand(given: Given) -> bool:
    """Eager first converts an operand of rank 0 to the other's dtype, and the kernel does not."""
    a, b = _tensor_and_other(given)
    if not isinstance(b, Tensor) or a.dtype == b.dtype or a.is_floating_point() or b.is_floating_point():
        return False
    return torch.result_type(a, b) != torch.promote_types(a.dtype, b.dtype)


def _widens_by_a_number(given: Given) -> bool:
    x, other = _tensor_and_other(given)
    is_candidate = isinstance(other, int | float) and not x.is_floating_point()
    return is_candidate and torch.result_type(x, other) != x.dtype


def _loses_a_number(given: Given) -> bool:
    x, other = _tensor_and_other(given)
    if x.dtype not in _HALVES or not isinstance(other, int | float):
        return False
    return other != 0 and not torch.finfo(x.dtype).tiny <= abs(other) <= torch.finfo(x.dtype).max


def bounds_outside_dtype(given: Given) -> Given:
    """Return the bounds of a clamp that lie outside its integer dtype, moved to the dtype's ends."""
    x, has_float_bound = given["self"], any(isinstance(given.get(n), float) for n in ("min", "max"))
    if x.is_floating_point() or x.dtype is torch.bool or has_float_bound:
        return {}
    bounds = {name: value for name, value in given.items() if isinstance(value, int | float)}
    low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return {name: min(max(value, low), high) for name, value in bounds.items() if not low <= value <= high}


def _overflows(given: Given) -> bool:
    value, dtype = given["s"], given["dtype"]
    return dtype in _HALVES and isinstance(value, int | float) and abs(value) > torch.finfo(dtype).max


def _counts_by_bools(given: Given) -> bool:
    return any(isinstance(given.get(name), bool) for name in ("start", "end", "step"))


def _cuts(given: Given) -> bool:
    return any(isinstance(amount, int) and amount < 0 for amount in given["pad"])


def _is_undecided(*claims: Any) -> bool:
    """Whether one of the claims depends on data, beyond what the program's own checks say."""
    return any(guard_or_true(x) and not guard_or_false(x) for x in filter(sizes.depends_on_data, claims))


def bounds_of_slice(given: Given) -> tuple[Any, Any]:
    start, stop = given["start"], given["end"]
    is_open = stop is None or sizes.same(stop, sys.maxsize)
    return 0 if start is None else start, given["self"].shape[given["dim"]] if is_open else stop


def _may_overrun(given: Given) -> bool:
    """Whether data decides how the bounds meet the axis, as in ``kept[:100]`` and ``x[: count.item()]``."""
    extent, (start, stop) = given["self"].shape[given["dim"]], bounds_of_slice(given)
    if not any(map(sizes.depends_on_data, (extent, start, stop))):
        return False
    if _is_undecided(start < 0, stop < 0):
        return True
    start, stop = (bound + extent if sizes.at_most(bound, -1) else bound for bound in (start, stop))
    return _is_undecided(start < 0, start > extent, stop < start, stop > extent)


def _scales_a_tensor(given: Given) -> bool:
    return isinstance(given.get("other"), Tensor) and guard_or_true(given.get("alpha", 1) != 1)


def common_dtype(given: Given) -> torch.dtype:
    """Return the dtype that a binary operator computes in."""
    return torch.result_type(*list(given.values())[:2])


def _is_on_signed_integers(given: Given) -> bool:
    return common_dtype(given).is_signed and not common_dtype(given).is_floating_point


def _truncates_longs(given: Given) -> bool:
    return given.get("rounding_mode") == "trunc" and common_dtype(given) is torch.int64


def _fills_with_negative_zero(given: Given) -> bool:
    return any(is_negative_zero(given.get(name)) for name in ("fill_value", "s", "value"))


# ---- ranks and sizes

RANK_ZERO = Limit(_REDUCTIONS, "fails on a tensor of rank 0", lambda x: _tensors(x)[0].dim() == 0)
EMPTY_SUM = Limit(
    "mm bmm addmm", "leaves its result unwritten when it has nothing to sum", _has_empty_operand
)
EMPTY_AXIS = Limit("index_select", "fails on an empty axis", _may_index_an_empty_axis)
# This one has no repair, since export has put the wrong bound into the program's own assertions.
Limit("masked_select", "is given too little memory when the mask is the larger operand", _mask_is_larger)
OPEN_SLICE = Limit("slice slice_scatter", "cannot be planned where data decides its bounds", _may_overrun)
OPEN_SIGN = Limit(
    "select", "cannot be planned where data decides its sign", lambda x: _is_undecided(x["index"] < 0)
)

# ---- dtypes

SHORT_INDEX = Limit(
    "gather scatter scatter_add", "takes only int64 indices", lambda x: x["index"].dtype != torch.int64
)
HALF_NORM = Limit(f"{_NORMS} grid_sampler_2d", "computes in half precision", _is_half)
HALF_SUM = Limit(
    "cumsum var var_mean avg_pool2d convolution", "accumulates in half precision", _is_half, (1, 6)
)
HALF_NUMBER = Limit("add sub mul div", "rounds a number to half precision first", _loses_a_number)
HALF_RANGE = Limit(
    _quantized("choose_qparams choose_qparams_per_token_asymmetric"),
    "aborts on half precision",
    _is_half_input,
)
BFLOAT_CONVERSION = Limit(
    _quantized(" ".join(f"{way}quantize_per_{unit}" for way in ("", "de") for unit in _UNITS)),
    "aborts on bfloat16",
    lambda x: torch.bfloat16 in (x["input"].dtype, x.get("out_dtype"), x.get("output_dtype")),
)
DOUBLE_SOFTMAX = Limit("_log_softmax", "takes no double", lambda x: x["self"].dtype is torch.float64, (1, 6))
PROMOTION = Limit(
    "eq ne lt le gt ge maximum minimum fmod remainder", "promotes its operands otherwise", _narrows_an_operand
)
PROMOTION_BY_NUMBER = Limit("add sub", "does not promote a tensor for a number", _widens_by_a_number)
MIXED_DTYPES = Limit(
    "cat slice_scatter", "takes only one dtype", lambda given: len({x.dtype for x in _tensors(given)}) > 1
)
WIDE_BOUND = Limit("clamp hardtanh", "refuses a bound outside its dtype", bounds_outside_dtype)
WIDE_NUMBER = Limit("scalar_tensor", "refuses a number outside its dtype", _overflows)

# ---- arguments

NON_BLOCKING = Limit("_to_copy copy", "refuses non_blocking", lambda x: x["non_blocking"])
BOOL_RANGE = Limit("arange", "takes no bool", _counts_by_bools)
NEGATIVE_PAD = Limit("constant_pad_nd", "takes no negative amount", _cuts, (1, 6))
VOLUMES = Limit("convolution", "takes no volumes", lambda x: x["input"].dim() == 5, (1, 6))
UNUSED_ADDEND = Limit("addmm", "reads its addend when beta is 0", lambda x: x["beta"] == 0, (1, 6))
ALPHA = Limit("add", "scales the wrong operand if the first has one element", _scales_a_tensor)

# ---- results

REMAINDER_SIGN = Limit("remainder", "gives an integer the sign of the dividend", _is_on_signed_integers)
DOUBLE_REMAINDER = Limit("remainder", "rounds a double to single", lambda x: common_dtype(x) is torch.float64)
LONG_QUOTIENT = Limit("div", _IN_DOUBLE, _truncates_longs)
LONG_FMOD = Limit("fmod", _IN_DOUBLE, lambda x: common_dtype(x) is torch.int64)
LONG_POWER = Limit("pow", _IN_DOUBLE, _is_on_signed_integers)
LONG_ROUNDING = Limit("floor ceil trunc", _IN_DOUBLE, lambda x: x["self"].dtype is torch.int64)
UNROUNDED_NUMBER = Limit(
    "eq ne lt le gt ge", "does not round a number to 16 bits", _compares_with_a_finer_number
)
POOLED_NAN = Limit("max_pool2d_with_indices", "skips NaN", lambda x: x["self"].is_floating_point())
SIGN_OF_NAN = Limit("sign", "gives NaN for NaN", lambda x: x["self"].is_floating_point())
ABS_OF_ZERO = Limit("abs", "keeps the sign of a negative zero", lambda x: x["self"].is_floating_point())
NEGATIVE_ZERO = Limit(
    "full full_like scalar_tensor constant_pad_nd",
    "gets 0.0 from the file for -0.0",
    _fills_with_negative_zero,
)
