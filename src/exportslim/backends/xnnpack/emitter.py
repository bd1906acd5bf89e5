"""What an operator's declaration is written with.

A declaration emits XNNPACK's operations for one call, or raises ``Refused``. Whether XNNPACK takes a call
is found by emitting it, so that the two cannot disagree. A declaration may look past its operands, as a
product does past a transpose: only what it reads is an input of the fragment.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.processors import ANY, Processors
from exportslim.backends.xnnpack.subgraph import MAX_RANK, UNBOUNDED, Affine, Operation, Quantization, Value
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import dtype_of, index_of, is_getitem, is_tensor, name_of, shape_of, source_of
from exportslim.graph.sizes import Shape
from exportslim.ops.families import SPLITS

FLOATS = (torch.float32, torch.float16)


class Refused(Exception):
    """XNNPACK cannot compute a call as PyTorch does. The message is the reason in the report."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


Declaration = Callable[["Emitter", Node], Value]
DECLARATIONS: dict[str, Declaration] = {}


def declares(*names: str) -> Callable[[Declaration], Declaration]:
    def register(declaration: Declaration) -> Declaration:
        DECLARATIONS.update(dict.fromkeys(names, declaration))
        return declaration

    return register


class Emitter:
    """Collects the fragment that computes one node.

    Args:
        editor: Knows the weights. Without one, as for costs, whatever could be a weight is taken for one.
        lacking: Kinds of operation that the installed runtime does not have.
        processors: Those that the file must be right on.
    """

    def __init__(self, editor: Editor | None, lacking: Collection[str] = (), processors: Processors = ANY):
        self.editor, self.lacking, self.processors = editor, lacking, processors
        self.operations: list[Operation] = []
        self.reads: dict[Node, Value] = {}
        self.literals: dict[Value, torch.Tensor] = {}

    def compute(self, node: Node) -> Value:
        """Emit a node by its operator's declaration."""
        call = source_of(node) if is_getitem(node) else node
        require(name_of(call) in DECLARATIONS, f"XNNPACK has no {label_of(call)}")
        if call is not node and name_of(call) not in SPLITS:
            require(len(call.users) == 1 and index_of(node) == 0, "XNNPACK gives only its first result")
            node = call
        return DECLARATIONS[name_of(call)](self, node)

    # ---- operands

    def read(self, x: Any) -> Value:
        """Return a float tensor that is computed outside the fragment."""
        require(is_tensor(x), "an operand is a number that is known only at run time")
        require(dtype_of(x) in FLOATS, f"XNNPACK does not compute in {dtype_of(x)}")
        return self.read_as(x, None)

    def read_as(self, x: Node, quantization: Quantization | None) -> Value:
        if x not in self.reads:
            self.reads[x] = _checked(Value(shape_of(x), dtype_of(x), quantization))
        return self.reads[x]

    def literal(self, value: float, like: Value, shape: Sequence[int] = (1,)) -> Value:
        """Return a constant that holds one number everywhere. It has no axes if ``like`` has none."""
        require(like.dtype in FLOATS, "it mixes floats with quantized tensors")
        shape = shape if like.shape or shape != (1,) else ()
        return self.constant(torch.tensor(float(value), dtype=like.dtype).expand(shape))

    def constant(self, tensor: torch.Tensor) -> Value:
        made = Value(tuple(tensor.shape), tensor.dtype)
        self.literals[made] = tensor
        return made

    # ---- any operation

    def emit(self, kind: str, inputs: Sequence[Value], shape: Shape, **attributes: Any) -> Value:
        """Return the result of an operation, which has the type of its first input."""
        first = inputs[0]
        dtype = first.dtype
        require(all(x.dtype == dtype for x in inputs if x.load is None), "its operands differ in dtype")
        require(
            all(x.quantization == first.quantization for x in inputs if x.load is None),
            "its operands differ in scale",
        )
        return self.append(kind, inputs, Value(shape, dtype, first.quantization), **attributes)

    def arithmetic(self, kind: str, inputs: Sequence[Value], shape: Shape, **attributes: Any) -> Value:
        """As ``emit``, for an operation that makes new numbers and does not only choose among its inputs'."""
        require(inputs[0].dtype in FLOATS, f"XNNPACK does not compute in {inputs[0].dtype}")
        return self.emit(kind, inputs, shape, **attributes)

    def append(
        self,
        kind: str,
        inputs: Sequence[Value],
        output: Value,
        bounds: tuple[float, float] = UNBOUNDED,
        **attributes: Any,
    ) -> Value:
        require(kind not in self.lacking, f"this release of ExecuTorch has no XNN{kind}")
        self.operations.append(Operation(kind, list(inputs), _checked(output), attributes, bounds))
        return output

    # ---- common operations; each returns its operand where there is nothing to do

    def unary(self, kind: str, x: Value, **attributes: Any) -> Value:
        return self.arithmetic(kind, [x], x.shape, **attributes)

    def binary(self, kind: str, a: Value | float, b: Value | float) -> Value:
        like = a if isinstance(a, Value) else b
        assert isinstance(like, Value)
        operands = [x if isinstance(x, Value) else self.literal(x, like) for x in (a, b)]
        return self.arithmetic(kind, operands, broadcast(operands[0].shape, operands[1].shape))

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return x if (low, high) == UNBOUNDED else self.emit("Clamp", [x], x.shape, bounds=(low, high))

    def convert(self, x: Value, dtype: torch.dtype, quantization: Quantization | None = None) -> Value:
        if (x.dtype, x.quantization) == (dtype, quantization):
            return x
        return self.append("Convert", [x], Value(x.shape, dtype, quantization))

    def in_float32(self, x: Value, compute: Callable[[Value], Value]) -> Value:
        """Return ``compute(x)``, which runs in float32 if ``x`` is in float16."""
        if x.dtype != torch.float16:
            return compute(x)
        return self.convert(compute(self.convert(x, torch.float32)), x.dtype)

    def keeping_nan(self, x: Value, compute: Callable[[Value], Value]) -> Value:
        """Return ``compute(x)``, for kernels that clamp. Only their float32 forms keep NaN everywhere."""
        return self.in_float32(x, compute) if self.processors.comparisons_drop_nan else compute(x)

    def reshape(self, x: Value, shape: Shape) -> Value:
        if sizes.same_shape(x.shape, shape):
            return x
        require(can_reshape(shape), "XNNPACK reshapes only to shapes with one dynamic size at most")
        return self.emit("StaticReshape", [x], shape, num_dims=len(shape), new_shape=_zero_if_dynamic(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        shape = [x.shape[dim] for dim in order]
        return self.emit("StaticTranspose", [x], shape, num_dims=len(order), perm=list(order))

    def narrow(self, x: Value, dim: int, start: int, count: int) -> Value:
        if sizes.same(count, x.shape[dim]):
            return x
        require(sizes.is_static(start, count), "XNNPACK slices only between static bounds")
        shape, offsets = list(x.shape), [0] * len(x.shape)
        shape[dim], offsets[dim] = count, start
        attributes = {"num_dims": len(shape), "offsets": offsets, "sizes": _zero_if_dynamic(shape)}
        return self.emit("StaticSlice", [x], shape, **attributes)

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> Value:
        if not any([*before, *after]):
            return x
        require(math.isfinite(value), "the delegate's format holds no infinite padding")
        if isinstance(x.quantization, Affine):
            require(value == 0, "only zero is exact at every scale")
        shape = [size + more + rest for size, more, rest in zip(x.shape, before, after, strict=True)]
        amounts = {"pre_paddings": list(before), "post_paddings": list(after)}

        def padded(x: Value) -> Value:
            return self.emit("StaticConstantPad", [x], shape, padding_value=float(value), **amounts)

        # A processor without float16 arithmetic pads float16 with zero, whatever the value.
        return self.in_float32(x, padded) if value else padded(x)


def can_reshape(shape: Shape) -> bool:
    return sum(not sizes.is_static(size) for size in shape) <= 1


def broadcast(a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    aligned = ([1] * (rank - len(shape)) + list(shape) for shape in (a, b))
    return [y if sizes.is_one(x) else x for x, y in zip(*aligned, strict=True)]


def static_numbers(values: Sequence[Any], what: str) -> None:
    require(all(isinstance(value, int | float) for value in values), f"{what} is known only at run time")


def _zero_if_dynamic(shape: Shape) -> list[int]:
    """XNNPACK infers a size that is given as zero."""
    return [sizes.hint(size) if sizes.is_static(size) else 0 for size in shape]


def _checked(value: Value) -> Value:
    require(len(value.shape) <= MAX_RANK, f"XNNPACK's tensors have at most {MAX_RANK} axes")
    require(not sizes.is_empty(value.shape), "a tensor is empty")
    return value
