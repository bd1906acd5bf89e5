"""Lowering a program, and judging the file on the real runtime against PyTorch alone."""

import functools
from dataclasses import dataclass

import torch

import exportslim
from exportslim.analysis.aliases import written_state
from exportslim.lowering.stock import lower_stock
from exportslim.runtime import get_runtime, set_threads
from tests.fuzz.child import run_in_child
from tests.fuzz.running import equal, left_to_torch, observe, quietly, same_values
from tests.fuzz.vocabulary import Precision


@dataclass
class RuntimeOutcome:
    lowered: exportslim.Lowered
    missing_kernels: set  # the operators of which ``lower`` warned, so that the file was not run
    shares_state: bool

    @property
    def has_run(self):
        return not self.missing_kernels


@quietly()
def check_on_runtime(case):
    """Raises if lowering fails, the runtime fails or aborts, or any result differs from PyTorch's."""
    _load_runtime()
    with left_to_torch():
        programs = _exported(case)
        shares_state = _can_share_state(programs)
        expected = _expected(case, programs, shares_state)
    target = "portable" if case.target == "portable" else "xnnpack"
    config = _sharing_config() if shares_state else None
    with torch.enable_grad():  # as users call it
        lowered = exportslim.lower(programs, target, backend_config=config)
    missing = {call.operator for call in lowered.report.lowering.missing_kernels}
    if not missing and case.quantizer:
        # Its values are off the grid and may land on the next level, which only ``verify`` can weigh.
        calls = {name: [case.inputs(call) for call in case.calls] for name in programs}
        run_in_child(lambda: exportslim.verify(programs, lowered, calls, bisect=False))
    elif not missing:
        run_in_child(lambda: _compare(case, expected, lowered.buffer, shares_state))
    return RuntimeOutcome(lowered, missing, shares_state)


@quietly()
def check_stock_lowering(case, program):
    """What stock lowering gets right, it gets right after ``optimize``. False if it gets this wrong alone."""
    _load_runtime()
    expected = _expected(case, {"forward": program}, shares_state=False)

    def lower_and_run(each):
        pte = lower_stock(each)
        run_in_child(lambda: _compare(case, expected, pte, shares_state=False))

    try:
        lower_and_run(program)
    except Exception:  # stock lowering raises errors of every type
        return False
    lower_and_run(exportslim.optimize(program, "xnnpack").program)
    return True


@functools.cache
def _load_runtime():
    """Once, here, and not in every child. Threads would not survive a fork."""
    set_threads(1)


def _exported(case):
    """``lower`` takes no edge program, so one in Core ATen stands for it."""
    if case.quantizer:
        return {name: case.quantize(case.export(name, "aten")) for name in case.precisions}
    return {name: case.export(name, case.dialect.replace("edge", "core")) for name in case.precisions}


def _can_share_state(programs):
    """Methods share a buffer only if it starts at zero."""
    written = [each.state_dict[name] for each in programs.values() for name in written_state(each)]
    return len(programs) > 1 and bool(written) and not any(tensor.any() for tensor in written)


def _sharing_config():
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    return ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True))


def _expected(case, programs, shares_state):
    """``(method, call, observation)``, with the methods taking turns."""
    states, expected = {}, []
    for call in case.calls:
        for name, program in programs.items():
            state = states.setdefault(None if shares_state else name, {})
            expected.append((name, call, seen := observe(program, case.inputs(call), state)))
            state.update((key, seen.state[key]) for key in written_state(program))
    return expected


def _compare(case, expected, pte, shares_state):
    """The methods of one loaded program share its memory, so each has its own unless that is the point."""
    names = dict.fromkeys(name for name, _, _ in expected)
    shared = get_runtime().load_program(pte)
    programs = {name: shared if shares_state else get_runtime().load_program(pte) for name in names}
    methods = {name: program.load_method(name) for name, program in programs.items()}
    for name, call, seen in expected:
        results = methods[name].execute(case.inputs(call))
        written, outputs = results[: -len(seen.outputs)], results[-len(seen.outputs) :]
        for index, (old, new, precision) in enumerate(
            zip(seen.outputs, outputs, case.precisions[name], strict=True)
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
