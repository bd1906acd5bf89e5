"""Writing instructions into an emitted method.

The assembler's own call only the primitive operators that every build of the runtime has, and so no kernel.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from executorch.exir import ExecutorchProgramManager, schema
from executorch.exir.scalar_type import ScalarType

_STATIC, _BOUNDED = schema.TensorShapeDynamism.STATIC, schema.TensorShapeDynamism.DYNAMIC_BOUND


class Block(NamedTuple):
    """Bytes of planned memory."""

    arena: int
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Assembler:
    """Collects instructions. The methods that add a value to the plan return its index."""

    def __init__(self, emitted: ExecutorchProgramManager, plan: schema.ExecutionPlan):
        self._emitted, self._plan = emitted, plan
        self._instructions: list[Any] = []

    def constant(self, data: bytes) -> int:
        table = self._emitted.executorch_program.constant_buffer
        if (buffer := schema.Buffer(data)) not in table:
            table.append(buffer)
        return self._tensor(ScalarType.BYTE, [len(data)], data_index=table.index(buffer))

    def bytes_at(self, block: Block) -> int:
        return self._tensor(ScalarType.BYTE, [block.size], block)

    def copy(self, source: int, block: Block, times: int = 1) -> None:
        """Copy a tensor of bytes into a block of its size, and into the ``times - 1`` that follow."""
        index = self.value(schema.Int(0))
        rows = self._tensor(ScalarType.BYTE, [times, block.size], block)
        top = len(self._instructions)
        self.call("executorch_prim::et_copy_index", "tensor", rows, source, index)
        if times > 1:
            self.call("executorch_prim::add", "Scalar", index, self.value(schema.Int(1)), index)
            self._instructions.append(schema.JumpFalseCall(self._equals(index, times), top))

    @contextlib.contextmanager
    def in_first_call(self) -> Iterator[None]:
        """Run the instructions inside once after each load, which is when the runtime sets its values."""
        is_first = self.value(schema.Bool(True))
        with self.only_if(is_first):
            yield
            self.move(self.value(schema.Bool(False)), is_first)

    @contextlib.contextmanager
    def unless_marked(self, block: Block, mark: bytes) -> Iterator[None]:
        """Run the instructions inside unless a block holds the eight bytes of a mark, and then write them."""
        found, is_unmarked = self.value(schema.Int(0)), self.value(schema.Bool(True))
        self.call("aten::_local_scalar_dense", "", self._tensor(ScalarType.LONG, [1], block), found)
        with self.only_if(self._equals(found, int.from_bytes(mark, "little", signed=True))):
            self.move(self.value(schema.Bool(False)), is_unmarked)
        with self.only_if(is_unmarked):
            yield
            self.copy(self.constant(mark), block)

    def prepend(self) -> None:
        """Put the instructions first."""
        self._splice(0, 0)

    def replace(self, position: int) -> None:
        """Put the instructions in the place of one. A profile gives them all its debug handle."""
        handles = self._emitted.debug_handle_map.get(self._plan.name, {}).get(position)
        self._splice(position, position + 1)
        if handles is not None:
            places = range(position, position + len(self._instructions))
            self._emitted.debug_handle_map[self._plan.name].update(dict.fromkeys(places, handles))

    def _splice(self, start: int, stop: int) -> None:
        """Replace a range of the method's instructions, and renumber all that refers to those after it."""
        chain, count = self._plan.chains[0], len(self._instructions)

        def moved(index: int) -> int:
            return index if index < stop else index + count - (stop - start)

        for jump in (each.instr_args for each in chain.instructions):
            if isinstance(jump, schema.JumpFalseCall):
                jump.destination_instruction = moved(jump.destination_instruction)
        for jump in self._instructions:
            if isinstance(jump, schema.JumpFalseCall):
                jump.destination_instruction += start
        chain.instructions[start:stop] = map(schema.Instruction, self._instructions)
        if chain.stacktrace:
            chain.stacktrace[start:stop] = [schema.FrameList([])] * count
        emitted, method = self._emitted, self._plan.name
        for table in (emitted.debug_handle_map, emitted.delegate_map, emitted.instruction_id_to_num_outs_map):
            entries = table.get(method, {}).items()
            table[method] = {moved(index): entry for index, entry in entries if not start <= index < stop}

    @contextlib.contextmanager
    def loop_while(self, test: Callable[[], int]) -> Iterator[None]:
        top = len(self._instructions)
        with self.only_if(test()):
            yield
            self._instructions.append(schema.JumpFalseCall(self.value(schema.Bool(False)), top))

    def branch(self, condition: int, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        with self.only_if(condition):
            if_true()
            self._instructions.append(leave := schema.JumpFalseCall(self.value(schema.Bool(False)), 0))
        if_false()
        leave.destination_instruction = len(self._instructions)

    def move(self, source: int, target: int) -> None:
        self._instructions.append(schema.MoveCall(source, target))

    def is_less(self, left: int, right: int) -> int:
        result = self.value(schema.Bool(False))
        self.call("executorch_prim::lt", "Scalar", left, right, result)
        return result

    def call_delegate(self, backend_id: str, blob: bytes, args: list[int]) -> None:
        blobs = self._emitted.executorch_program.backend_delegate_data
        blobs.append(schema.BackendDelegateInlineData(blob))
        place = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(blobs) - 1)
        self._plan.delegates.append(schema.BackendDelegate(backend_id, place, []))
        self._instructions.append(schema.DelegateCall(len(self._plan.delegates) - 1, args))

    @contextlib.contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        self._instructions.append(jump := schema.JumpFalseCall(condition, 0))
        yield
        jump.destination_instruction = len(self._instructions)

    def _equals(self, value: int, number: int) -> int:
        result = self.value(schema.Bool(False))
        self.call("executorch_prim::eq", "Scalar", value, self.value(schema.Int(number)), result)
        return result

    def call(self, name: str, overload: str, *args: int) -> None:
        if (operator := schema.Operator(name, overload)) not in self._plan.operators:
            self._plan.operators.append(operator)
        self._instructions.append(schema.KernelCall(self._plan.operators.index(operator), list(args)))

    def _tensor(
        self, dtype: ScalarType, sizes: list[int], at: Block | None = None, data_index: int = 0
    ) -> int:
        place = at and schema.AllocationDetails(at.arena, at.offset & 0xFFFFFFFF, at.offset >> 32)
        # Some releases resize a tensor of rows to end at the row that they copy.
        dynamism = _BOUNDED if len(sizes) > 1 else _STATIC
        order = list(range(len(sizes)))
        return self.value(schema.Tensor(dtype, 0, sizes, order, False, 0, data_index, place, dynamism))

    def value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1
