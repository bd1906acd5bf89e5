"""Random valid programs, as text that can be read, saved and run again."""

import textwrap
import warnings

import torch
from hypothesis import strategies as st

from tests.fuzz.steps import arithmetic, effects, flow, layers, movement, quantization, take_steps  # noqa: F401
from tests.fuzz.steps.delegation import left_out_by_xnnpack
from tests.fuzz.writer import Writer

# Decomposing takes ten times as long as exporting, and lowering longer still.
_DIALECTS = ["aten"] * 16 + ["core", "edge"]
_TARGETS = ["generic", "xnnpack", "portable", "ethos-u55-128", "xnnpack", "ethos-u85-256"]
_DTYPES = [torch.float32] * 12 + [torch.float64, torch.float16, torch.int64, torch.bool]
_LAYOUTS = [""] * 10 + [".mT.contiguous().mT", ".contiguous(memory_format=torch.channels_last)"]
_MOST_STEPS, _MOST_RESULTS = 6, 4

_TEMPLATE = """\
dialect, target, follow_up = {dialect!r}, {target!r}, {follow_up!r}
exact = {exact}
dynamic_axes = lambda n, k: {dynamic_axes}
inputs = lambda seed, n, k: [{inputs}]
state = dict({state})

def forward({parameters}):
{lines}
    return {results}
"""


@st.composite
def programs(draw):
    w = Writer(draw)
    dialect = w.pick(_DIALECTS)
    target = "xnnpack" if dialect == "edge" and w.chance(2) else w.pick(_TARGETS)
    follow_up = w.pick([None] * 93 + ["repeat"] * 4 + ["save", "decompose", "lower"])
    shape = [w.extent() for _ in range(w.pick([3, 2, 4, 3, 4, 1]))]
    layout = w.pick(_LAYOUTS[: 10 + (len(shape) > 1) + (len(shape) == 4)])
    w.values.append(w.input(shape, w.pick(_DTYPES), layout))
    with torch.no_grad(), torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # such as of the variance of one element
        torch.manual_seed(0)
        if (dialect, target) == ("edge", "xnnpack"):
            take_steps(w, 2, [left_out_by_xnnpack])
        take_steps(w, w.number(2, _MOST_STEPS))
    results = _results(w)
    lines = "\n".join(w.lines)
    used = w.mentioned(f"{lines} {results}")
    inputs = [name for name in w.inputs if w.known[name] in used]
    return _TEMPLATE.format(
        dialect=dialect,
        target=target,
        follow_up=follow_up,
        exact=[x.exact for x in results],
        dynamic_axes=[w.dynamic_axes[name] for name in inputs],
        inputs=", ".join(w.inputs[name] for name in inputs),
        state=", ".join(f"{name}={text}" for name, text in w.state.items()),
        parameters=", ".join([*inputs, *w.state]),
        lines=textwrap.indent(lines, "    "),
        results=tuple(results),
    )


def _results(w):
    """The last value, most that nothing reads, and now and then any other."""
    loose = [x for x in reversed(w.values[:-1]) if x not in w.read and not w.chance(5)]
    return [w.values[-1], *loose[: _MOST_RESULTS - 1], *([w.pick(w.values)] if w.chance(4) else [])]
