"""Writing instructions for the start of an emitted method.

They call only the primitive operators that every build of the runtime has, so they need no kernel.
"""

import contextlib
from collections.abc import Iterator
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
        index = self._value(schema.Int(0))
        rows = self._tensor(ScalarType.BYTE, [times, block.size], block)
        top = len(self._instructions)
        self._call("executorch_prim::et_copy_index", "tensor", rows, source, index)
        if times > 1:
            self._call("executorch_prim::add", "Scalar", index, self._value(schema.Int(1)), index)
            self._instructions.append(schema.JumpFalseCall(self._equals(index, times), top))

    @contextlib.contextmanager
    def in_first_call(self) -> Iterator[None]:
        """Run the instructions inside once after each load, which is when the runtime sets its values."""
        is_first = self._value(schema.Bool(True))
        with self._only_if(is_first):
            yield
            self._instructions.append(schema.MoveCall(self._value(schema.Bool(False)), is_first))

    @contextlib.contextmanager
    def unless_marked(self, block: Block, mark: bytes) -> Iterator[None]:
        """Run the instructions inside unless a block holds the eight bytes of a mark, and then write them."""
        found, is_unmarked = self._value(schema.Int(0)), self._value(schema.Bool(True))
        self._call("aten::_local_scalar_dense", "", self._tensor(ScalarType.LONG, [1], block), found)
        with self._only_if(self._equals(found, int.from_bytes(mark, "little", signed=True))):
            self._instructions.append(schema.MoveCall(self._value(schema.Bool(False)), is_unmarked))
        with self._only_if(is_unmarked):
            yield
            self.copy(self.constant(mark), block)

    def prepend(self) -> None:
        """Put the instructions first, and renumber all that refers to those of the method."""
        chain, count = self._plan.chains[0], len(self._instructions)
        for instruction in chain.instructions:
            if isinstance(instruction.instr_args, schema.JumpFalseCall):
                instruction.instr_args.destination_instruction += count
        chain.instructions[:0] = map(schema.Instruction, self._instructions)
        if chain.stacktrace:
            chain.stacktrace[:0] = [schema.FrameList([])] * count
        emitted, method = self._emitted, self._plan.name
        for table in (emitted.debug_handle_map, emitted.delegate_map, emitted.instruction_id_to_num_outs_map):
            table[method] = {index + count: entry for index, entry in table.get(method, {}).items()}

    @contextlib.contextmanager
    def _only_if(self, condition: int) -> Iterator[None]:
        self._instructions.append(jump := schema.JumpFalseCall(condition, 0))
        yield
        jump.destination_instruction = len(self._instructions)

    def _equals(self, value: int, number: int) -> int:
        result = self._value(schema.Bool(False))
        self._call("executorch_prim::eq", "Scalar", value, self._value(schema.Int(number)), result)
        return result

    def _call(self, name: str, overload: str, *args: int) -> None:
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
        return self._value(schema.Tensor(dtype, 0, sizes, order, False, 0, data_index, place, dynamism))

    def _value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1
