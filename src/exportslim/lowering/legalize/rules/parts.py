"""Complex tensors as their real and imaginary parts, since hardly any kernel takes a complex tensor.

A complex rule gets each complex operand as a ``Complex``, and may return one. That result is joined by an
``aten.complex`` node, which the next rule looks through, so only the joins that leave the program remain.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import dtype_of, is_tensor, operator_of, shape_of, source_of
from exportslim.lowering.kernels import is_complex
from exportslim.lowering.legalize.rules.registry import Function, Operands, RuleKind, legalizes

aten = torch.ops.aten


class Complex(NamedTuple):
    real: Any
    imag: Any

    def each(self, function: Callable[[Any], Any]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def is_join(node: Node) -> bool:
    """Whether the call makes a complex tensor of its two parts."""
    return operator_of(node) is aten.complex.default


def is_split(editor: Editor, node: Node) -> bool:
    """Whether the call takes apart a complex tensor that no rule made, such as an input."""
    if operator_of(node) is not aten.view_as_real_copy.default:
        return False
    return not is_join(source_of(node)) and editor.constant(source_of(node)) is None


def legalizes_complex(*operators: Any) -> Callable[[Function], Function]:
    """Register a function of real and imaginary parts as the rule for calls that touch a complex tensor."""

    def register(function: Function) -> Function:
        legalizes(*operators, kind=RuleKind.ALWAYS, matches=is_complex, operands=_in_parts)(
            lambda *args, **kwargs: _joined(function(*args, **kwargs))
        )
        return function

    return register


def _joined(value: Any) -> Any:
    if isinstance(value, Complex):
        dtype = torch.promote_types(value.real.dtype, value.imag.dtype)
        parts = torch.broadcast_tensors(value.real.to(dtype), value.imag.to(dtype))
        # Torch would compare dynamic strides, and so narrow the sizes.
        return torch.complex(*(x if sizes.is_static(*x.shape) else x.contiguous() for x in parts))
    return [_joined(item) for item in value] if isinstance(value, list | tuple) else value


def _in_parts(editor: Editor, node: Node) -> Operands:
    builder = Builder(editor, node)

    def parts_of(x: Any) -> Any:
        if not (is_tensor(x) and dtype_of(x).is_complex):
            return x
        if is_join(x):
            return Complex(*(builder.expand(part, shape_of(x)) for part in x.args))
        if (stored := editor.constant(x)) is not None:
            return Complex(*(builder.constant(part.resolve_neg()) for part in (stored.real, stored.imag)))
        pairs = builder.call(aten.view_as_real_copy.default, x)
        return Complex(*(builder.call(aten.select.int, pairs, -1, index) for index in (0, 1)))

    return map_arg(node.args, parts_of), dict(map_arg(node.kwargs, parts_of))


@legalizes(
    aten.sym_size.int, kind=RuleKind.ALWAYS, matches=lambda x: is_join(source_of(x)), operands=_in_parts
)
def size_of_real_part(x: Complex, dim: int) -> sizes.Size:
    """Read the size from a part, so that the join can go."""
    return x.real.shape[dim]
