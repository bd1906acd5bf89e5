"""ExecuTorch's own operators, and the kernels that calls are emitted as."""

import functools
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.executorch_prim_ops_registry import is_sym_op
from executorch.exir.sym_util import eval_upper_bound
from torch.fx import GraphModule, Node

from exportslim.graph import private

__all__ = [
    "LoweredBackendModule",
    "delegate_calls",
    "eval_upper_bound",
    "executorch_call_delegate",
    "is_sym_op",
    "kernel_name",
]

aten = torch.ops.aten

# What ``to_edge`` puts in an operator's place.
_EMITTED_AS = {
    "aten::clone": "dim_order_ops::_clone_dim_order.out",
    "aten::_to_copy": "dim_order_ops::_to_dim_order_copy.out",
    "aten::empty.memory_format": "dim_order_ops::_empty_dim_order.out",
    "aten::empty_like": "dim_order_ops::_empty_dim_order.out",
}
_VIEWS = ("aten::reshape", "aten::view", "aten::view_copy")


def delegate_calls(module: GraphModule) -> list[Node]:
    return module.graph.find_nodes(op="call_function", target=executorch_call_delegate)


@functools.cache
def kernel_name(target: Any) -> str | None:
    """Return the name of the kernel that a call is emitted as, or None if it cannot be emitted."""
    operator: Any = private.aten_operator(target)
    if operator.name() in _VIEWS:
        return "executorch_prim::et_view.default"  # unless it is returned, it needs no kernel
    if operator.name() == "exportslim::window":
        return "aten::narrow_copy.out"
    if operator is target and operator.name() in _EMITTED_AS:
        return _EMITTED_AS[operator.name()]
    schema = private.schema_of(operator)
    namespace, name = schema.name.split("::")
    if schema.is_mutable and name.endswith("_"):
        return operator.name()
    overload = schema.overload_name or "default"
    if operator.is_view and hasattr(getattr(aten, f"{name}_copy", None), overload):
        name += "_copy"
    try:
        return (
            private.edge_overload(getattr(getattr(getattr(torch.ops, namespace), name), overload))
            .to_out_variant()
            .name()
        )
    except (RuntimeError, AssertionError):  # ExecuTorch's two ways to say that it finds none
        return None
