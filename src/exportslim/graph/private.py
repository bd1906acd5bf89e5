"""Every private torch API that the optimizer needs, each behind one function.

``tests/graph/test_private.py`` notices when one of them changes.
"""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    disable_fake_tensor_cache,
)
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, _ShapeEnvGuardError
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_structure as tree_structure
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

# How torch says that it cannot go on without knowing a size or a value.
SIZE_ERRORS = (
    _ShapeEnvGuardError,
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


def aten_operator(target: object) -> Any | None:
    """Return the torch operator behind a call's target, which the edge dialect wraps."""
    if isinstance(target, torch._ops.OpOverload):
        return target
    inner = getattr(target, "_op", None)
    return inner if isinstance(inner, torch._ops.OpOverload) else None


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def edge_overload(operator: Any) -> Any:
    """Return the edge dialect's wrapper of a torch operator."""
    schema = schema_of(operator)
    namespace, name = schema.name.split("::")
    edge = sys.modules["executorch.exir.dialects._ops"].ops.edge  # whoever made an edge graph imported it
    return getattr(getattr(getattr(edge, namespace), name), schema.overload_name or "default")


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_composite(operator: Any) -> bool:
    """Whether the operator is defined by other operators, so that its schema may not tell all."""
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    )


def fake_mode_of(values: Iterable[object]) -> FakeTensorMode:
    """Return the mode that owns these values' symbols, or a new one if none is fake."""
    fakes = [value for value in values if isinstance(value, FakeTensor)]
    symbolic = [fake for fake in fakes if any(isinstance(size, torch.SymInt) for size in fake.shape)]
    return (symbolic or fakes)[-1].fake_mode if fakes else FakeTensorMode(shape_env=ShapeEnv())


def belongs_to(value: torch.Tensor, mode: FakeTensorMode) -> bool:
    return isinstance(value, FakeTensor) and value.fake_mode is mode


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on metadata alone, leaving no guard in the caller's shape environment."""
    guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, guards, enable_python_dispatcher(), torch.no_grad():
        yield


@contextlib.contextmanager
def faking_without_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on metadata alone, and raise one of ``SIZE_ERRORS`` where torch would narrow a size."""
    with (
        mode,
        ignoring_new_symbols(mode),
        _refusing_guards(mode),
        enable_python_dispatcher(),
        torch.no_grad(),
    ):
        yield


def ignoring_new_symbols(mode: FakeTensorMode) -> contextlib.AbstractContextManager[None]:
    """Return a context whose new data-dependent symbols no node has to bind."""
    return mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()


@contextlib.contextmanager
def _refusing_guards(mode: FakeTensorMode) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if mode.shape_env and mode.shape_env.var_to_range:
            stack.enter_context(mode.shape_env.error_on_new_guards())
            stack.enter_context(disable_fake_tensor_cache(mode))  # a cached call would ask for no guard
            stack.enter_context(without_convolution_libraries())
        yield


@contextlib.contextmanager
def without_convolution_libraries() -> Iterator[None]:
    """Eager chooses among these by the sizes of a convolution, which a trace would keep as a guard."""
    with (
        torch.backends.mkldnn.flags(False, deterministic=None, allow_tf32=None),
        torch.backends.nnpack.flags(False),
    ):
        yield


def functionalized(program: ExportedProgram, mode: FakeTensorMode) -> ExportedProgram | None:
    """Return the program without writes in place.

    None where torch would have to narrow a dynamic size, which it would do in the caller's program too.
    """
    try:
        with _refusing_guards(mode):
            return program.run_decompositions({})
    except _ShapeEnvGuardError:
        return None


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that a view was taken of, and any other tensor as it is."""
    return tensor if tensor._base is None else tensor._base


def expression_of(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Expr:
    return size.node.expr


def interval_of(expression: sympy.Expr, box: Iterable[tuple[sympy.Symbol, Any, Any]]) -> tuple[Any, Any]:
    """Return the ends of an expression's range by torch's interval arithmetic, given those of its symbols."""
    # Torch has no rule for sympy's choice between truths, which nested conditions make.
    expression = expression.replace(sympy.ITE, lambda test, yes, no: (test & yes) | (~test & no))
    found = bound_sympy(expression, {symbol: ValueRanges(low, high) for symbol, low, high in box})
    return found.lower, found.upper


def new_symbol(mode: FakeTensorMode, least: int, most: int) -> str:
    """Return the name of a new symbol that depends on data, and lies between two limits."""
    assert mode.shape_env
    with mode.shape_env.ignore_fresh_unbacked_symbols():
        symbol = expression_of(mode.shape_env.create_unbacked_symint())
    mode.shape_env.constrain_symbol_range(symbol, least, most)
    # Or export has each retrace give a new one in its place.
    mode.shape_env.unbacked_renamings[symbol] = symbol
    return str(symbol)


def symbol_named(fake: FakeTensor, symbol: str) -> Any:
    """Return a symbol of the shape environment that a fake tensor is in."""
    assert fake.fake_mode.shape_env
    return fake.fake_mode.shape_env.create_symintnode(sympy.Symbol(symbol, integer=True), hint=None)


def example_of(size: torch.SymInt, guess: int | None = None) -> int | None:
    """Return the size's value at export.

    One that depends on data has none, unless its symbols take a guess.
    """
    node: Any = size.node
    if node.hint is not None:
        return node.hint
    # A size that two branches return starts out as data-dependent, and may turn out to be an input's.
    value = node.expr.xreplace(node.shape_env.backed_var_to_val)
    if guess is not None and not value.is_number:
        return max(int(value.xreplace(dict.fromkeys(value.free_symbols, sympy.Integer(guess)))), guess)
    return int(value) if value.is_number else None


def equalities_guarded(mode: FakeTensorMode | None) -> list[sympy.Eq]:
    """Return the equalities between sizes that torch has taken from the example while it traced."""
    guards = mode.shape_env.guards if mode and mode.shape_env else ()
    return [guard.expr for guard in guards if isinstance(guard.expr, sympy.Eq)]


def forget_guards(mode: FakeTensorMode, doubted: Collection[sympy.Expr]) -> None:
    """Keep torch from proving anything by these guards."""
    environment: Any = mode.shape_env
    environment.guards[:] = [guard for guard in environment.guards if guard.expr not in doubted]
    environment.divisible = {x for x in environment.divisible if not any(each.has(x) for each in doubted)}
    environment._update_version_counter()
    environment._maybe_evaluate_static.cache_clear()
    environment.fake_tensor_cache.clear()
    asserted = [each.expr for listed in environment.deferred_runtime_asserts.values() for each in listed]
    kept = [*(guard.expr for guard in environment.guards), *asserted]
    environment.axioms = {
        claim: truth
        for each in kept
        for claim, truth in environment.get_implications(environment.simplify(each))
    }


def copy_input_guards(source: ExportedProgram, copy: ExportedProgram) -> None:
    """A loaded program holds its input guards as text, which a rebuilt one cannot derive again."""
    copy._guards_code = list(source._guards_code)


def is_function_transform(node: torch.fx.Node) -> bool:
    """Whether this is one of the calls by which export records ``vmap`` and its kin."""
    return getattr(node.target, "__module__", "") == "torch._functorch.predispatch"


def is_guard_call(node: torch.fx.Node) -> bool:
    """Whether this is the check of inputs that ``ExportedProgram.module()`` puts first."""
    return node.op == "call_module" and node.target == "_guards_fn"
