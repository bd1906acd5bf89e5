"""Rules for any operator: empty results, numbers as operands, and torch's own decompositions."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_tensor, operator_of, results_of, tensors_of, value_of
from exportslim.lowering.kernels import needs_kernel
from exportslim.lowering.legalize.rules.registry import (
    ANY_OPERATOR,
    Function,
    Operands,
    RuleKind,
    is_real,
    legalizes,
)
from exportslim.lowering.private import torch_decomposition
from exportslim.lowering.sizes.bounds import planned_size
from exportslim.ops import effects

aten = torch.ops.aten

# The dtype of the tensor that ``to_edge`` makes of each type of number.
_EDGE_DTYPES = {torch.SymInt: torch.int32, torch.SymFloat: torch.float32, float: torch.float32}


def _has_no_elements(node: Node) -> bool:
    if not (node.all_input_nodes and tensors_of(node)) or operator_of(node) is aten.full.default:
        return False
    results = [value_of(result) for result in results_of(node).values() if result.users]
    is_empty = bool(results) and all(isinstance(x, Tensor) and sizes.is_empty(x.shape) for x in results)
    return is_empty and effects.is_pure(node) and is_real(node)


def _shapes_and_dtypes(editor: Editor, node: Node) -> Operands | None:
    if not editor.symbols(node.graph).explain(node):
        return None
    size = Builder(editor, node).size
    return [(list(map(size, x.shape)), x.dtype) for x in tensors_of(node)], {}


@legalizes(
    ANY_OPERATOR,
    kind=RuleKind.ALWAYS,
    matches=_has_no_elements,
    operands=_shapes_and_dtypes,
    is_required=True,
)
def empty_results(*results: tuple[sizes.Shape, torch.dtype]) -> list[Tensor]:
    """Replace each empty result by ``full``, since many kernels crash on empty operands."""
    return [torch.full(list(shape), 0, dtype=dtype) for shape, dtype in results]


def _with_operator(_: Editor, node: Node) -> Operands:
    return (operator_of(node), *node.args), dict(node.kwargs)


def _narrows_a_number(node: Node) -> bool:
    """Whether the tensor that ``to_edge`` makes of a number would lose its value or change a dtype."""
    if len(node.args) != 2 or type(number := value_of(node.args[1])) not in _EDGE_DTYPES:
        return False
    parameter = private.schema_of(operator_of(node)).arguments[1]
    if not (is_tensor(node.args[0]) and isinstance(parameter.type, torch.TensorType) and is_real(node)):
        return False
    x = value_of(node.args[0])
    dtype, edge_dtype = _dtype_beside(x, number), _EDGE_DTYPES[type(number)]
    if isinstance(number, float):
        return dtype is torch.float64 and torch.tensor(number).item() != number
    is_wide = (
        None in map(planned_size, (number, -number)) if edge_dtype is torch.int32 else dtype is torch.float64
    )
    return is_wide or dtype != torch.result_type(_example_of(x), torch.zeros([], dtype=edge_dtype))


def _example_of(x: Tensor) -> Tensor:
    return torch.zeros([1] * min(x.dim(), 1), dtype=x.dtype)


def _dtype_beside(x: Tensor, number: Any) -> torch.dtype:
    return torch.result_type(x, 1 if isinstance(number, int | torch.SymInt) else 1.0)


@legalizes(
    ANY_OPERATOR, kind=RuleKind.ALWAYS, matches=_narrows_a_number, operands=_with_operator, is_required=True
)
def with_number_as_tensor(operator: Any, x: Tensor, number: Any, **kwargs: Any) -> Tensor:
    dtype = _dtype_beside(x, number)
    if x.dim() and dtype.itemsize < 4:  # The tensor sets the result's dtype, so the number may stay exact.
        dtype = torch.int64 if isinstance(number, torch.SymInt) else torch.float32
    return operator(x, torch.scalar_tensor(number, dtype=dtype), **kwargs)


@legalizes("sym_sum", kind=RuleKind.ALWAYS, is_required=True)
def sum_of_sizes(terms: list[sizes.Size]) -> sizes.Size:
    """Add the terms one by one, since ExecuTorch's passes refuse ``sym_sum``."""
    return sum(terms[1:], terms[0])


# ---- torch's decompositions


@functools.cache
def _core_table() -> dict[Any, Function]:
    """Return torch's table for ATen alone, since ExecuTorch keeps the quantization operators whole."""
    table: dict[Any, Function] = torch.export.default_decompositions().materialize()
    return {operator: function for operator, function in table.items() if operator.namespace == "aten"}


@functools.cache
def _core_decomposition(operator: Any) -> Function | None:
    if operator in _core_table():
        return _core_table()[operator]
    # The table leaves out the composite operators that may return their operand, such as dropout.
    is_composite = operator.namespace == "aten" and private.is_composite(operator)
    return operator.decompose if is_composite and torch.Tag.core not in operator.tags else None


def is_beyond_core(node: Node) -> bool:
    """Whether torch decomposes the call on the way to Core ATen."""
    operator: Any = operator_of(node)
    is_edge_movement = operator is not node.target and torch.Tag.view_copy in operator.tags
    return not is_edge_movement and _core_decomposition(operator) is not None


def _may_decompose(node: Node) -> bool:
    return needs_kernel(node) and effects.is_known(node) and not effects.binds_a_symbol(node)


@legalizes(ANY_OPERATOR, matches=lambda x: _may_decompose(x) and is_beyond_core(x), operands=_with_operator)
def to_core_aten(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    decomposition: Any = _core_decomposition(operator)
    return decomposition(*args, **kwargs)


def _has_other_decomposition(node: Node) -> bool:
    is_candidate = _may_decompose(node) and not is_beyond_core(node) and not effects.is_random(node)
    return is_candidate and torch_decomposition(operator_of(node)) is not None


@legalizes(ANY_OPERATOR, kind=RuleKind.FALLBACK, matches=_has_other_decomposition, operands=_with_operator)
def to_primitives(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    decomposition: Any = torch_decomposition(operator)
    return decomposition(*args, **kwargs)
