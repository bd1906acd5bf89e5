"""Lowering a program, and judging the file on the real runtime against PyTorch alone."""

import contextlib
import functools
import math
from unittest import mock

import torch

import exportslim
from exportslim.analysis.aliases import written_state
from exportslim.lowering.stock import lower_stock
from exportslim.runtime import set_threads
from exportslim.verification import private
from exportslim.verification.on_runtime import Session, runtime_inputs, shared_state_of
from tests import phone
from tests.fuzz.child import run_in_child
from tests.fuzz.running import Refused, equal, left_to_torch, observe, quietly, same_values
from tests.fuzz.vocabulary import Precision

_MAX_ERROR = 0.05
_TOO_SENSITIVE = "not judged, since rounding alone changes its quantized result by a quarter"
# The refusals that the manual names, by their words.
_REFUSALS = {
    "whose example is transposed in memory": "a write to a transposed input",
    "no float output": "no float output to quantize for",
    "returns NaN": "an output of NaN, which quantize refuses",
    "would change no layer": "a scheme that would change no layer",
}


@quietly()
def check_on_runtime(case, cpu=None):
    """Return the facts that hold of the program. ``passed`` is among them if its file ran.

    It raises if lowering fails, the runtime fails or aborts, or any result differs from PyTorch's.
    ``cpu`` names a processor of ``tests.phone`` to run on, in place of this process's runtime.
    """
    _load_runtime()
    with left_to_torch():
        programs = _exported(case)
        expected = _expected(case, programs)
    if case.scheme:  # quantize runs files too, so all of it needs the child.
        _warm_up()
        return run_in_child(lambda: _unless_refused(_check_quantize, case, programs, expected, cpu))
    return _unless_refused(_check_lower, case, programs, expected, cpu)


@quietly()
def check_stock_lowering(case, program):
    """What stock lowering gets right, it gets right after ``optimize``. False if it gets this wrong alone."""
    _load_runtime()
    expected = _expected(case, {"forward": program})

    def lower_and_run(each):
        pte = lower_stock(each)
        run_in_child(lambda: _compare(case, expected, _outputs(case, expected, pte, False, None)))

    try:
        lower_and_run(program)
    except Exception:  # stock lowering raises errors of every type
        return False
    lower_and_run(exportslim.optimize(program, "xnnpack").program)
    return True


@functools.cache
def _load_runtime():
    """Load the runtime once for all children, with one thread, since threads do not survive a fork."""
    set_threads(1)


@functools.cache
def _warm_up():
    """Quantize once in the parent, so that no child spends seconds on imports and on filling caches."""
    layers, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softplus()), torch.ones(2, 4)
    quantized = exportslim.quantize(torch.export.export(layers, (x,)), scheme="static_int8", max_error=1)
    exportslim.verify(quantized.program, exportslim.lower(quantized.program))


def _unless_refused(check, *arguments):
    try:
        return check(*arguments)
    except (exportslim.InputError, exportslim.QuantizationError) as refusal:
        if "tracing left a fake one" in str(refusal):  # PT2E does that, for a number in a body.
            raise Refused from refusal
        if not (
            known := {f"not run, for {why}" for words, why in _REFUSALS.items() if words in str(refusal)}
        ):
            raise
        return known


def _exported(case):
    """Return the methods of one model. ``lower`` takes no edge program, so Core ATen stands for that."""
    if case.quantizer and not case.scheme:
        programs = {name: case.quantize(case.export(name, "aten")) for name in case.precisions}
    else:
        programs = {name: case.export(name, case.dialect.replace("edge", "core")) for name in case.precisions}
    # Each export has copied the model, and methods share only what is one tensor.
    state = {name: each.state_dict[name] for each in programs.values() for name in written_state(each)}
    for each in programs.values():
        each.state_dict.update({name: x for name, x in state.items() if name in each.state_dict})
    return programs


def _expected(case, programs):
    """Return ``(method, call, observation)`` for each call, with the methods taking turns on one state."""
    state, expected = {}, []
    for call in case.calls:
        for name, program in programs.items():
            expected.append((name, call, seen := observe(program, case.inputs(call), state)))
            state.update((key, seen.state[key]) for key in written_state(program))
    return expected


def _check_lower(case, programs, expected, cpu):
    lowered, facts = _lowered(programs, _target_of(case, cpu))
    if "passed" not in facts:
        return facts
    if case.quantizer:
        is_judged = run_in_child(lambda: _verify(case, expected, programs, lowered, cpu))
        return facts | {"quantized by PT2E"} if is_judged else {_TOO_SENSITIVE}

    def run_and_compare():
        _compare(case, expected, _outputs(case, expected, lowered.buffer, shared_state_of(lowered), cpu))
        if "with written buffers" in facts and len(programs) == 1 and not cpu:
            _compare(case, expected, _outputs_on_used_memory(case, expected, lowered.buffer))

    if cpu:  # The runner is a process of its own already.
        run_and_compare()
    else:
        run_in_child(run_and_compare)
    return facts


def _check_quantize(case, programs, expected, cpu):
    """The file must match the quantized program, and be as near to the float one as the report says."""
    limit = _MAX_ERROR if case.scheme == "auto" else math.inf
    quantized = exportslim.quantize(
        programs, inputs=_calls(case, expected), scheme=case.scheme, max_error=limit
    )
    lowered, facts = _lowered(quantized.program, quantized.target)
    if "passed" not in facts:
        return facts
    if not _verify(case, expected, quantized.program, lowered, cpu):
        return {_TOO_SENSITIVE}
    found = quantized.report.quantization
    assert found.error <= limit, f"the error {found.error} is above the limit"
    # The report's error was measured on this machine's runtime, so that is where it is measured again.
    outputs = _outputs(case, expected, lowered.buffer, shared_state_of(lowered), None)
    for name, precisions in case.precisions.items():
        calls = [
            (seen, got) for (method, _, seen), got in zip(expected, outputs, strict=True) if method == name
        ]
        for index in (i for i, each in enumerate(precisions, -len(precisions)) if each > Precision.RANDOM):
            want = torch.cat([seen.outputs[index].flatten() for seen, _ in calls])
            got = torch.cat([results[index].flatten() for _, results in calls])
            if want.is_floating_point():
                want, got = want.double(), got.double()
                distance = (got - want).masked_fill(equal(got, want), 0).norm()
                allowed = found.error * want.nan_to_num(0, 0, 0).norm() + 2e-3 * math.sqrt(want.numel())
                assert distance <= allowed, f"output {index} of {name} is further off than {found.error}"
    return facts | {f"with a layer that quantize made {layer.precision}" for layer in found.layers}


def _target_of(case, cpu):
    if case.target == "portable":
        return "portable"
    # The programs that name an NPU are a third of all, and on Arm they go to the target for Arm.
    return "xnnpack-arm64" if cpu in phone.CPUS and case.target.startswith("ethos") else "xnnpack"


def _lowered(programs, target):
    with torch.enable_grad():  # as users call it
        lowered = exportslim.lower(programs, target)
    report = lowered.report
    if missing := sorted({call.operator for call in report.lowering.missing_kernels}):
        return lowered, {f"not run, for a missing kernel: {', '.join(missing)}"}
    changes = " ".join(note.text for note in report.changes)
    facts = {
        "passed": True,
        "with a delegate": report.lowering.partitions,
        "with several methods": len(programs) > 1,
        "with methods that share state": shared_state_of(lowered),
        "with written buffers": any(map(written_state, programs.values())),
        "with bounded attention": "attended only to the keys" in changes,
        "with attention bounded at run time": "as found at run time" in changes,
        "with attention in tiles": "in tiles" in changes,
        "with padding skipped": "does not pad" in changes,
        f"target {lowered.target.name}": True,
    }
    rewrites = {f"rewritten by {note.pass_name}" for note in report.changes}
    return lowered, {fact for fact, holds in facts.items() if holds} | rewrites


def _calls(case, expected):
    return [(name, case.inputs(call)) for name, call, _ in expected]


@contextlib.contextmanager
def _loaded(pte, shares_arenas, cpu):
    """Yield a function that runs a method of the file, by its name, on a list of inputs."""
    if cpu:
        with phone.load(pte, cpu, bool(shares_arenas)) as program:
            # A file takes a transposed input contiguous, which Python's bindings see to by themselves.
            yield lambda name, inputs: program.call(name, *runtime_inputs(inputs)).outputs
    elif shares_arenas:
        method = functools.cache(private.load_program(pte).load_method)
        yield lambda name, inputs: method(name)(inputs)
    else:
        yield private.load_module(pte, None).run_method


def _outputs(case, expected, pte, shares_arenas, cpu):
    with _loaded(pte, shares_arenas, cpu) as run:
        return [run(name, inputs) for name, inputs in _calls(case, expected)]


def _outputs_on_used_memory(case, expected, pte):
    """A method that is loaded again gets the arena as the earlier calls left it, as on a microcontroller."""
    program = private.load_program(pte)
    for _ in range(2):
        method = program.load_method("forward")
        outputs = [method(inputs) for _, inputs in _calls(case, expected)]
    return outputs


def _verify(case, expected, programs, lowered, cpu):
    """Quantized values are off the grid and may land on the next level, which only ``verify`` can weigh.

    Return False if the difference is above its ceiling, though disturbed rounding explains it.
    """

    def on_cpu(session, on_host=Session._loader):
        if session._shares_arenas and not shared_state_of(lowered):
            return on_host(session)  # It loads a method twice on one arena, which the runner cannot.
        run = session.enter_context(_loaded(lowered.buffer, shared_state_of(lowered), cpu))
        return lambda name: functools.partial(run, name)

    with mock.patch.object(Session, "_loader", on_cpu) if cpu else contextlib.nullcontext():
        try:
            exportslim.verify(programs, lowered, _calls(case, expected))
        except exportslim.VerificationError:
            with mock.patch("exportslim.verification.reference._COARSE_CEILING", math.inf):
                exportslim.verify(programs, lowered, _calls(case, expected))
            return False
    return True


def _compare(case, expected, outputs):
    for (name, call, seen), results in zip(expected, outputs, strict=True):
        written, returned = results[: -len(seen.outputs)], results[-len(seen.outputs) :]
        for index, (old, new, precision) in enumerate(
            zip(seen.outputs, returned, case.precisions[name], strict=True)
        ):
            what = f"output {index} of {name} in call {call}"
            if precision is Precision.RANDOM:
                assert (old.shape, old.dtype) == (new.shape, new.dtype), f"{what} has another shape or dtype"
            else:
                same_values(old, new, precision, what)
        _same_writes(case.inputs(call), seen.inputs, written)


def _same_writes(before, after, returned):
    """The runtime returns the inputs that it wrote, without their names."""
    for old, (name, new) in zip(before, after.items(), strict=True):
        assert any(x.shape == new.shape and equal(x, new).all() for x in [old, *returned]), (
            f"the write to {name} is lost or wrong"
        )
