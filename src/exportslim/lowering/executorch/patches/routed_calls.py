"""The loop that runs the chosen experts of a mixture, in place of the one call that stood for all of them.

Upstream fault: the emitter has no switch. Each branch of a ``cond`` is a program of its own to lower, and a
loop copies its carries in every trip.

    result = zeros; start = 0
    top:  if start == count: jump to end
          expert, stop = experts[start], ends[start]
          jump, by bisection, to that expert:  rows = delegate(x[sources[start:stop]])
                                               result[targets[start:stop]] = rows
          start = stop; jump to top
"""

import functools
import marshal
from dataclasses import replace
from typing import Any, NamedTuple

from executorch.exir import schema

from exportslim.lowering.executorch.emission import Emitted
from exportslim.lowering.executorch.patches.assembler import Assembler

# No backend has this name, so a program that kept such a call would fail to load, and not run wrongly.
BACKEND_ID = "exportslim.routed"

_LOOP = ("full.out", "index_put_", "index_select.out", "narrow_copy.out", "select_copy.int_out")
_ROUTES = (
    "clamp.out",
    "cumsum.out",
    "div.out_mode",
    "remainder.Tensor_out",
    "scatter_add.out",
    "topk.values",
)
KERNELS = tuple(f"aten::{name}" for name in (*_LOOP, *_ROUTES))


class Expert(NamedTuple):
    """``gathers`` pairs each tensor that it reads some rows of with the place for those rows."""

    blob: bytes
    gathers: list[tuple[int, int]]
    inputs: list[int]


class RoutedCall(NamedTuple):
    """What the call holds in place of a blob. Each number is the position of one of its arguments.

    The last four are working memory: for one integer, and for one expert's sources, targets and result.
    """

    backend_id: str
    delegates: list[tuple[Any, ...]]  # the fields of each ``Expert``
    experts: int
    ends: int
    sources: int
    targets: int
    result: int
    number: int
    own_sources: int
    own_targets: int
    own_result: int

    def to_bytes(self) -> bytes:
        return marshal.dumps(tuple(self))


def backend_of(delegate: Any) -> str:
    """Return the backend that the runtime needs for a lowered module, which may stand for a routed call."""
    if delegate.backend_id != BACKEND_ID:
        return delegate.backend_id
    return RoutedCall(*marshal.loads(delegate.processed_bytes)).backend_id


def expand_routed_calls(emitted: Emitted) -> bool:
    """Put a loop in the place of each routed call."""
    blobs = emitted.manager.executorch_program.backend_delegate_data
    stand_ins = {x.processed.index for plan in emitted.plans for x in plan.delegates if x.id == BACKEND_ID}
    described = {index: RoutedCall(*marshal.loads(blobs[index].data)) for index in stand_ins}
    for plan in emitted.plans if stand_ins else ():
        for position, call in reversed(_delegate_calls(plan)):
            if (delegate := plan.delegates[call.delegate_index]).id == BACKEND_ID:
                assembler = Assembler(emitted.manager, plan)
                _Loop(assembler, plan, described[delegate.processed.index], call.args).write()
                assembler.replace(position)
        _drop_stand_ins(plan)
    if stand_ins:
        _drop_unused_blobs(emitted.manager.executorch_program)
    return bool(stand_ins)


def _delegate_calls(plan: schema.ExecutionPlan) -> list[tuple[int, schema.DelegateCall]]:
    steps = enumerate(instruction.instr_args for instruction in plan.chains[0].instructions)
    return [(position, step) for position, step in steps if isinstance(step, schema.DelegateCall)]


def _drop_stand_ins(plan: schema.ExecutionPlan) -> None:
    """The runtime loads every delegate that a method lists."""
    kept = [index for index, delegate in enumerate(plan.delegates) if delegate.id != BACKEND_ID]
    renumbered = {old: new for new, old in enumerate(kept)}
    plan.delegates = [plan.delegates[index] for index in kept]
    for _, call in _delegate_calls(plan):
        call.delegate_index = renumbered[call.delegate_index]


def _drop_unused_blobs(program: schema.Program) -> None:
    """The serializer refuses a blob that no method lists. Equal ones are kept once."""
    places: dict[bytes, int] = {}
    for delegate in (each for plan in program.execution_plan for each in plan.delegates):
        blob = program.backend_delegate_data[delegate.processed.index].data
        delegate.processed = replace(delegate.processed, index=places.setdefault(blob, len(places)))
    program.backend_delegate_data = list(map(schema.BackendDelegateInlineData, places))


class _Loop:
    def __init__(self, assembler: Assembler, plan: schema.ExecutionPlan, call: RoutedCall, args: list[int]):
        self._assembler, self._plan, self._call, self._args = assembler, plan, call, args
        self._zero, self._no = assembler.value(schema.Int(0)), assembler.value(schema.Bool(False))
        self._start, self._stop, self._length, self._expert = (
            assembler.value(schema.Int(0)) for _ in range(4)
        )

    def write(self) -> None:
        a, call, args, zero = self._assembler, self._call, self._args, self._zero
        # Each expert resizes the working memory to its own rows.
        for position in args[call.own_sources :]:
            self._plan.values[position].val.shape_dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND
        count = a.value(schema.Int(0))
        a.call("aten::sym_size", "int", args[call.targets], zero, count)
        width = a.value(schema.Int(self._plan.values[args[call.result]].val.sizes[1]))
        self._kernel("full.out", a.value(schema.IntList([count, width])), zero, into=call.result)
        a.move(zero, self._start)
        with a.loop_while(lambda: a.is_less(self._start, count)):
            for vector, number in ((call.experts, self._expert), (call.ends, self._stop)):
                self._kernel("select_copy.int_out", args[vector], zero, self._start, into=call.number)
                a.call("aten::_local_scalar_dense", "", args[call.number], number)
            a.call("executorch_prim::sub", "Scalar", self._stop, self._start, self._length)
            for vector, own in ((call.sources, call.own_sources), (call.targets, call.own_targets)):
                self._kernel("narrow_copy.out", args[vector], zero, self._start, self._length, into=own)
            with a.only_if(self._is_below(len(call.delegates))):
                self._switch(0, len(call.delegates))
                targets, result = (
                    a.value(schema.OptionalTensorList([args[call.own_targets]])),
                    args[call.result],
                )
                a.call("aten::index_put_", "", result, targets, args[call.own_result], self._no, result)
            a.move(self._stop, self._start)

    def _switch(self, first: int, end: int) -> None:
        if end - first == 1:
            self._run(Expert(*self._call.delegates[first]))
        else:
            middle = (first + end) // 2
            below, above = (
                functools.partial(self._switch, *ends) for ends in ((first, middle), (middle, end))
            )
            self._assembler.branch(self._is_below(middle), below, above)

    def _run(self, expert: Expert) -> None:
        call, args = self._call, self._args
        for whole, rows in expert.gathers:
            self._kernel("index_select.out", args[whole], self._zero, args[call.own_sources], into=rows)
        arguments = [args[position] for position in (*expert.inputs, call.own_result)]
        self._assembler.call_delegate(call.backend_id, expert.blob, arguments)

    def _is_below(self, number: int) -> int:
        return self._assembler.is_less(self._expert, self._assembler.value(schema.Int(number)))

    def _kernel(self, name: str, *operands: int, into: int) -> None:
        """An out variant takes its result twice: as an argument, and as what it returns."""
        operator, _, overload = name.partition(".")
        self._assembler.call(f"aten::{operator}", overload, *operands, *[self._args[into]] * 2)
