"""``while_loop`` on a runtime that has jumps, from an emitter that has only ``scan``.

Upstream fault: the emitter refuses ``while_loop``.

The loop is emitted as a scan of one step, with a marker between its test and its body. Two edits
to the instructions then make it a true loop, with no bound on its trips:

    top:  go = test(carries)                    top:  go = test(carries)
          exit_unless(go)                             if not go: jump to end
          carries = body(carries)       ->            carries = body(carries)
          index = index + 1                           index = index + 0
          if index != 1: jump to top                  if index != 1: jump to top
          index = index - 1                           index = index - 1
                                                end:
"""

import torch
from executorch.exir.schema import EValue, ExecutionPlan, Instruction, Int, JumpFalseCall, KernelCall

from exportslim.errors import InputError
from exportslim.lowering.executorch.emission import Emitted

_MARKER = "exportslim::exit_unless"
_END_OF_A_SCAN = ["executorch_prim::add", "executorch_prim::eq", "jump", "executorch_prim::sub"]

# No kernel has this name, so a program that kept a marker would fail to load, and not run wrongly.
_library = torch.library.Library("exportslim", "FRAGMENT")
_library.define("exit_unless(Tensor go) -> Tensor")
_library.define("exit_unless.out(Tensor go, *, Tensor(a!) out) -> Tensor(a!)")
_library.impl("exit_unless", torch.empty_like, "Meta")
exit_unless = torch.ops.exportslim.exit_unless.default


def close_loops(emitted: Emitted) -> bool:
    """Turn each marker into its loop's exit."""
    plans = [plan for plan in emitted.plans if any(operator.name == _MARKER for operator in plan.operators)]
    for plan in plans:
        names, instructions = [operator.name for operator in plan.operators], plan.chains[0].instructions
        steps = [_step(instruction, names) for instruction in instructions]
        for position in [position for position, step in enumerate(steps) if step == _MARKER]:
            _close(plan, instructions, steps, position)
        _drop_operator(plan, names.index(_MARKER))
    return bool(plans)


def _close(plan: ExecutionPlan, instructions: list[Instruction], steps: list[str], marker: int) -> None:
    jumps_over_marker = (
        position
        for position in range(marker, len(steps))
        if steps[position] == "jump" and instructions[position].instr_args.destination_instruction <= marker
    )
    back = next(jumps_over_marker, None)  # the first is that of the innermost loop
    if back is None or steps[back - 2 : back + 2] != _END_OF_A_SCAN:
        raise InputError(
            "This ExecuTorch emits loops in a way that exportslim does not know, so while_loop cannot be "
            "lowered. Install a supported release: pip install 'exportslim[executorch]'"
        )
    go = instructions[marker].instr_args.args[0]
    instructions[marker] = Instruction(JumpFalseCall(go, destination_instruction=back + 2))
    plan.values.append(EValue(Int(0)))
    instructions[back - 2].instr_args.args[1] = len(plan.values) - 1


def _step(instruction: Instruction, names: list[str]) -> str:
    if isinstance(call := instruction.instr_args, KernelCall):
        return names[call.op_index]
    return "jump" if isinstance(call, JumpFalseCall) else "other"


def _drop_operator(plan: ExecutionPlan, index: int) -> None:
    """Selective builds read this table, and would look for a kernel."""
    del plan.operators[index]
    for chain in plan.chains:
        for instruction in chain.instructions:
            if isinstance(call := instruction.instr_args, KernelCall) and call.op_index > index:
                call.op_index -= 1
