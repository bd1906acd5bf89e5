"""Random valid programs, as text that can be read, saved and run again."""

import importlib
import math
import pkgutil
import textwrap
import warnings

import torch
from hypothesis import strategies as st

from tests.fuzz import steps
from tests.fuzz.steps import take_steps
from tests.fuzz.steps.delegation import left_out_by_xnnpack
from tests.fuzz.steps.long_attention import attention_over_a_cache, attention_over_a_long_sequence
from tests.fuzz.steps.quantization import layer_to_quantize
from tests.fuzz.steps.sizes import arithmetic_on_sizes
from tests.fuzz.writer import CHANNELS_LAST, MOST_ELEMENTS, Writer, most

for _topic in pkgutil.iter_modules(steps.__path__):
    importlib.import_module(f"{steps.__name__}.{_topic.name}")  # Each module registers its steps.

_DIALECTS = ["aten"] * 4 + ["core", "edge"]
_FOLLOW_UPS = (
    [None] * 38 + ["verify"] * 4 + ["repeat"] * 2 + ["save", "decompose", "quantize", "stock", "lower"]
)
# The first two are PT2E's configurations, and the rest are the schemes of ``quantize``.
_QUANTIZERS = ["static", "dynamic"] * 2 + ["auto", "dynamic_int8", "static_int8", "weight_int8", "int4"]
_TARGETS = ["generic", "xnnpack", "portable", "ethos-u55-128", "xnnpack", "ethos-u85-256"]
_DTYPES = [torch.float32] * 12 + [torch.float64, torch.float16, torch.int64, torch.bool]
_LAYOUTS = [""] * 10 + [".mT.contiguous().mT"] + [CHANNELS_LAST] * 5
_MOST_STEPS, _MOST_RESULTS = 6, 4

_TEMPLATE = """\
dialect, target, follow_up = {dialect!r}, {target!r}, {follow_up!r}
quantizer = {quantizer!r}
precisions = {precisions}
dynamic_axes = lambda n, k: {dynamic_axes}
inputs = lambda seed, is_last, n, k: [{inputs}]
state = dict({state})
{methods}"""
_METHOD = """
def {name}({parameters}):
{lines}
    return {results}
"""


@st.composite
def programs(draw):
    w = Writer(draw)
    dialect = w.pick(_DIALECTS)
    target = "xnnpack" if dialect == "edge" and w.chance(2) else w.pick(_TARGETS)
    follow_up = w.pick(_FOLLOW_UPS)
    quantizer = w.pick(_QUANTIZERS) if w.chance(5) and not w.has_specials else None
    shape = [w.extent() for _ in range(w.pick([3, 2, 4, 3, 4, 1]))]
    while math.prod(map(most, shape)) > MOST_ELEMENTS:
        shape.pop()
    layout = w.pick(_LAYOUTS if len(shape) == 4 else _LAYOUTS[: 10 + (len(shape) > 1)])
    w.values.append(w.input(shape, w.pick(_DTYPES), layout))
    with torch.no_grad(), torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # such as of the variance of one element
        torch.manual_seed(0)
        if (dialect, target) == ("edge", "xnnpack"):
            take_steps(w, 2, [left_out_by_xnnpack])
        if w.chance(12):
            take_steps(w, 1, [attention_over_a_cache, attention_over_a_long_sequence])
        if quantizer:
            take_steps(w, 1, [layer_to_quantize])
        take_steps(w, w.number(1, _MOST_STEPS // 2))
        if w.is_dynamic and w.chance(2):
            take_steps(w, 1, [arithmetic_on_sizes])
        # A second method is the start of the first, so the two read and write the same state differently.
        methods = {"start": (list(w.lines), _results(w))} if w.chance(6) else {}
        take_steps(w, w.number(1, _MOST_STEPS // 2))
    methods = {"forward": (w.lines, _results(w)), **methods}
    used = w.mentioned(" ".join(f"{lines} {results}" for lines, results in methods.values()))
    inputs = [name for name in w.inputs if w.known[name] in used]
    parameters = ", ".join([*inputs, *w.state])
    return _TEMPLATE.format(
        dialect=dialect,
        target=target,
        follow_up=follow_up,
        quantizer=quantizer,
        precisions={name: [x.precision for x in results] for name, (_, results) in methods.items()},
        dynamic_axes=[w.dynamic_axes[name] for name in inputs],
        inputs=", ".join(w.inputs[name] for name in inputs),
        state=", ".join(f"{name}={text}" for name, text in w.state.items()),
        methods="".join(_method(name, parameters, *method) for name, method in methods.items()),
    )


def _method(name, parameters, lines, results):
    body = textwrap.indent("\n".join(lines), "    ")
    return _METHOD.format(name=name, parameters=parameters, lines=body, results=tuple(results))


def _results(w):
    """The last value, most that nothing reads, and now and then any other."""
    loose = [x for x in reversed(w.values[:-1]) if x not in w.read and not w.chance(5)]
    return [w.values[-1], *loose[: _MOST_RESULTS - 1], *([w.pick(w.values)] if w.chance(4) else [])]
