"""Every private API of torch that lowering needs, each behind one function.

The tests of the rules and of planned sizes call each of them, and so notice when one changes.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.value_ranges import ValueRanges

from exportslim.graph.extremes import largest_value
from exportslim.graph.private import forget_guards, without_convolution_libraries

_HEAD = 16  # The first argument of a call lies among this many parts of its key.


def upper_bound(size: torch.SymInt, limit: int, use_examples: bool) -> int | None:
    """Return the most that a size can be, or None if that is past ``limit``.

    With ``use_examples``, a symbol whose own bound is past the limit goes no higher than its example.
    """
    environment: Any = size.node.shape_env
    expression = size.node.expr
    box = []
    for symbol in sorted(expression.free_symbols, key=str):
        known = environment.var_to_range.get(symbol, ValueRanges.unknown_int())
        example = environment.backed_var_to_val.get(symbol)
        if use_examples and known.upper > limit and example is not None:
            known = ValueRanges(min(known.lower, example), example)
        box.append((symbol, known.lower, known.upper))
    bound = largest_value(expression, tuple(box))
    return int(bound) if bound <= limit else None


def limit_size(size: Any, bound: int) -> None:
    """Give an upper bound to a size that is one symbol."""
    environment: Any = size.node.shape_env
    if (known := environment.var_to_range.get(size.node.expr)) is not None:
        environment.var_to_range[size.node.expr] = ValueRanges(min(known.lower, bound), bound)


@contextlib.contextmanager
def sizes_as_when_exported(fake_modes: Iterable[Any]) -> Iterator[None]:
    """Trace dynamic sizes as export did, and then give the caller's programs their ranges and guards back.

    Export takes each size to be two at least, and a program that was loaded has lost that. Torch then asks
    whether a size is one at every step, and no decomposition can be traced for all sizes.
    """
    dynamic = {mode.shape_env: mode for mode in fake_modes if mode and mode.shape_env}
    with contextlib.ExitStack() as undo:
        for environment, mode in dynamic.items():
            examples = environment.backed_var_to_val
            ranges = {
                symbol: known for symbol, known in environment.var_to_range.items() if symbol in examples
            }
            if not ranges:
                continue
            undo.enter_context(without_convolution_libraries())
            undo.callback(_restore, mode, ranges, {guard.expr for guard in environment.guards})
            widest = {
                symbol: ValueRanges(2, known.upper)
                for symbol, known in ranges.items()
                if symbol.is_integer and known.lower < 2 < known.upper and examples[symbol] >= 2
            }
            _set_ranges(environment, widest)
        yield


def _set_ranges(environment: Any, ranges: Mapping[Any, Any]) -> None:
    environment.var_to_range.update(ranges)
    environment._maybe_evaluate_static.cache_clear()
    environment.fake_tensor_cache.clear()


def _restore(mode: Any, ranges: Mapping[Any, Any], guards: Set[Any]) -> None:
    _set_ranges(mode.shape_env, ranges)
    if added := {guard.expr for guard in mode.shape_env.guards} - guards:
        forget_guards(mode, added)


def outside_tracing() -> AbstractContextManager[Any]:
    """Return a context in which operators compute on real tensors, and are not recorded."""
    return _disable_current_modes()


def torch_decomposition(operator: Any) -> Callable[..., Any] | None:
    """Return torch's decomposition of an operator beyond Core ATen, or the ATen form of a primitive."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    return decomposition_table.get(operator)


def scan(step: Callable[..., Any], carries: list[Any], rows: list[Any], operands: list[Any]) -> Any:
    """Call the operator behind ``torch.scan``, whose public form would start the compiler."""
    return torch.ops.higher_order.scan(step, carries, rows, tuple(operands))


def while_loop(
    test: Callable[..., Any], step: Callable[..., Any], carries: list[Any], operands: list[Any]
) -> Any:
    """Call the operator behind ``torch.while_loop``, whose public form would start the compiler."""
    return torch.ops.higher_order.while_loop(test, step, tuple(carries), tuple(operands))


def forget_unbound_symbols(fake_mode: Any) -> None:
    """ExecuTorch 1.4's passes leave data-dependent sizes unbound, and the next trace fails on them."""
    if fake_mode.shape_env:
        fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()


def forget_calls_on_modules(fake_modes: Iterable[Any]) -> None:
    """Drop the calls of delegates from torch's caches, which would hold their weights for good."""
    shape_envs = [mode.shape_env for mode in fake_modes if mode and mode.shape_env]
    for cache in (FakeTensorMode.cache, *(each.fake_tensor_cache for each in shape_envs)):
        for key in [key for key in cache if any(isinstance(x, torch.nn.Module) for x in key.key[:_HEAD])]:
            del cache[key]
