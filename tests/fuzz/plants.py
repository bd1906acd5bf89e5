"""Bugs to plant, to learn whether the random programs would show them. Each swaps one of our functions."""

import contextlib
import dataclasses
import functools
import operator
import pkgutil
from unittest import mock

import torch

from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, name_of
from exportslim.graph.spans import Span
from tests.fuzz.on_runtime import check_on_runtime
from tests.fuzz.promises import check
from tests.fuzz.running import Case, Refused


def _first_element(real, context, operand):
    tensor = context.editor.constant(operand)
    return tensor.flatten()[0].item() if tensor is not None and tensor.numel() else real(context, operand)


def _in_memory_order(x):
    return x.clone().as_strided(x.shape, x.contiguous().stride()) if isinstance(x, torch.Tensor) else x


def _untyped(real, value, *rest):
    return real(int(value) if isinstance(value, float) and value.is_integer() else value, *rest)


def _sliceable_softmax(real, node):
    rule = real(node)
    return dataclasses.replace(rule, whole=()) if rule and "softmax" in name_of(node) else rule


def _with_the_old_dims(real, site, layout):
    return real(site, layout) | {name: arguments(site.node)[name] for name in site.rule.dims}


def _across_gaps(real, a, b, dim):
    if a[1] and b[1]:
        moved = Span(a[1][dim].last + 1, b[1][dim].count, b[1][dim].step)
        b = b[0], (*b[1][:dim], moved, *b[1][dim + 1 :])
    return real(a, b, dim)


def _in_the_usual_order(real, context, convolution, stacking):
    return real(context, convolution, dataclasses.replace(stacking, order=sorted(stacking.order)))


def _last_trip_first(real, builder, flow, trips):
    with mock.patch("exportslim.passes.control_flow.Span", lambda trip, count: Span(trips - 1 - trip, count)):
        return real(builder, flow, trips)


def _one_key_short(real, bounds, where, length):
    start, stop = real(bounds, where, length)
    return start, bounds._largest([bounds._plus(stop, -1), bounds._plus(start, 2)])


# What goes wrong: the function that is replaced, and its stand-in, which is given the real one first.
PLANTS = {
    "no_ops: a constant is judged by its first element": ("passes.no_ops._uniform_value", _first_element),
    "duplicates: 2.0 equals 2": ("analysis.identity.key_of", _untyped),
    "dead_code: a loop's result does not need its carry": (
        "passes.dce._result",
        lambda real, flow, index: real(flow, index)[: len(flow.producers)],
    ),
    "folding: a result's strides are ignored": (
        "passes.folding._evaluate",
        lambda real, *args: _in_memory_order(real(*args)),
    ),
    "requantization: scales need not agree": (
        "passes.requantization.parameters_of",
        lambda real, node: [1.0, *real(node)[1:]],
    ),
    "control_flow: the other branch is inlined": (
        "passes.control_flow._decision",
        lambda real, *args: {True: False, False: True}.get(real(*args)),
    ),
    "unrolling: the trips run backward": ("passes.control_flow._unrolled", _last_trip_first),
    "joins: slices join across a gap": ("passes.joins._joined", _across_gaps),
    "chains: movement crosses a softmax": (
        "passes.chains.is_uniform",
        lambda real, node: real(node) or "softmax" in name_of(node),
    ),
    "space_to_depth: the order of phases is ignored": (
        "passes.space_to_depth._into_convolution",
        _in_the_usual_order,
    ),
    "slices: a softmax is cut along its axis": ("driver.context.rule_of", _sliceable_softmax),
    "slices: a slice of a strided slice starts too early": (
        "graph.spans.Span.then",
        lambda real, a, b: Span(a.start + b.start, b.count, a.step * b.step),
    ),
    "slices: a window's surplus is cut off the wrong end": (
        "ops.windows._Window._reach",
        lambda real, *args: real(*args[:-1], args[-1][::-1]),
    ),
    "layout: dim arguments are not renumbered": ("ops.arranging.dim_changes", _with_the_old_dims),
    "channel_order: a bias keeps its order": (
        "passes.channel_order.gathering.axis_of",
        lambda real, port, label: None if len(port.shape) == 1 else real(port, label),
    ),
    "repeats: tiled copies count as interleaved": (
        "passes.repeats._Repeated.unstacked",
        lambda real, repeated, builder, x, shape: builder.reshape(x, shape),
    ),
    "attention: a row with no key is not silenced": (
        "passes.attention._masked",
        lambda real, builder, scores, mask: (real(builder, scores, mask)[0], builder.scalar(1, like=scores)),
    ),
    "functionalization: every write is private": ("driver.functionalization._is_private", lambda *_: True),
    "effects: random draws are pure": ("ops.effects.is_random", lambda *_: False),
    "sizes: equal in the example is equal": (
        "graph.sizes.same",
        lambda real, a, b: sizes.hint(a) == sizes.hint(b),
    ),
    "repair: results may alias": ("driver.repair.sharing.Sharing.of", lambda *_: frozenset()),
    "repair: memory formats are not restored": ("driver.repair.results._same_format", lambda *_: True),
    "repair: stale strides stay": ("graph.editor.Editor.refresh", lambda *_: None),
}
# These are in ``lower`` and ``quantize``, so only a run of the file shows them.
RUNTIME_PLANTS = {
    "attention: the last visible key is left out": ("lowering.attention.bounds.Bounds._ends", _one_key_short),
    "attention: every tile gets the first tile's keys": (
        "lowering.attention.tiling.Tiling.keys_of",
        lambda real, tiling, tile: tiling.keys[0],
    ),
    "sizes: a remainder and a quotient round as in C": (
        "lowering.sizes.arithmetic._rewritten",
        lambda real, node: None if node.target in (operator.mod, operator.floordiv) else real(node),
    ),
    "state: a first value is not stored": ("lowering.state.first_values.starts_at_zero", lambda *_: True),
    "state: used memory is not cleared": ("lowering.executorch.patches.prologue._clear", lambda *_: None),
    "state: a write in place overtakes a read": ("lowering.state.in_place._is_last_reader", lambda *_: True),
    "delegate: a transpose is taken for a no-op": (
        "backends.xnnpack.peephole._changes_nothing",
        lambda real, operation: real(operation) or operation.kind == "StaticTranspose",
    ),
    "quantize: the error is understated": (
        "quantization.measurement.relative_error",
        lambda real, *args: real(*args) / 4,
    ),
}


@contextlib.contextmanager
def planted(name):
    path, stand_in = (PLANTS | RUNTIME_PLANTS)[name]
    real = pkgutil.resolve_name(f"exportslim.{path}")
    with mock.patch(f"exportslim.{path}", functools.wraps(real)(lambda *a, **k: stand_in(real, *a, **k))):
        yield


def fault_with(names, trial):
    """Return what the check raises with these bugs planted. A ``Case`` is checked on the runtime."""
    with contextlib.ExitStack() as bugs:
        for name in names:
            bugs.enter_context(planted(name))
        try:
            check_on_runtime(trial) if isinstance(trial, Case) else check(trial, follow_up=False)
        except Refused:
            return None
        except Exception as fault:  # A planted bug may raise anything.
            return fault
    return None


def shown_by(trial, names):
    """Return the fault of each bug that fails the check by itself. It bisects, as most show none."""
    if not names or (fault := fault_with(names, trial)) is None:
        return {}
    if len(names) == 1:
        return {names[0]: fault}
    return shown_by(trial, names[: len(names) // 2]) | shown_by(trial, names[len(names) // 2 :])
