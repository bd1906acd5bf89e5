"""Which calls a runtime can run: the operators that it links, and the limits of their kernels."""

import functools
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from torch.fx import Node

from exportslim.graph.nodes import name_of, operator_of, tensors_of
from exportslim.lowering.executorch.operators import is_sym_op, kernel_name
from exportslim.lowering.executorch.patches.while_loops import exit_unless
from exportslim.lowering.kernels.limits import limits_on
from exportslim.lowering.kernels.operator_list import DEFAULT
from exportslim.runtime import get_runtime

# Every build has these, whatever it selects.
_BUILT_IN = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")
_TAKE_COMPLEX = frozenset({"view_as_real", "_fft_r2c", "_fft_c2r", "view", "reshape", "select"})


@dataclass(frozen=True)
class Kernels:
    """The operators of one build of the runtime, by the names that ExecuTorch's selective build takes.

    Attributes:
        default: What ``default`` stands for in the list. None stands for the runtime on this machine.
        has_faster_forms: Whether a call that has a kernel may become several calls that take less time.
    """

    listed: frozenset[str] = frozenset({DEFAULT})
    default: frozenset[str] | None = None
    has_faster_forms: bool = True

    def lists(self, name: str) -> bool:
        """Whether the user named the operator, or all of its namespace."""
        return name in self.listed or f"{name.partition('::')[0]}::*" in self.listed

    def has(self, name: str) -> bool:
        default = get_runtime().operator_registry.operator_names if self.default is None else self.default
        return (DEFAULT in self.listed and name in default) or self.lists(name) or name.startswith(_BUILT_IN)

    def has_backend(self, backend_id: str) -> bool:
        """Whether the runtime has a backend that the published builds have. Another build must list it."""
        return DEFAULT in self.listed or f"{backend_id}::*" in self.listed

    def links(self, node: Node) -> bool:
        """Whether the call needs no kernel, or the runtime has one for its operator."""
        return not needs_kernel(node) or ((name := kernel_name(node.target)) is not None and self.has(name))

    def problem(self, node: Node) -> str | None:
        """Return why the runtime cannot run a call, or None if it can."""
        if not needs_kernel(node):
            return None
        if (name := kernel_name(node.target)) is None:
            return "It has no out variant, and ExecuTorch needs one"
        if not self.has(name):
            return f"The runtime has no kernel for {name}"
        if is_complex(node) and name_of(node) not in _TAKE_COMPLEX and name.startswith("aten::"):
            return f"The kernel {name} takes no complex numbers"
        in_force = (each for each in limits_on(node) if not each.lifted_in or _release() < each.lifted_in)
        return next((f"The kernel {name} {limit.reason}" for limit in in_force), None)


def needs_kernel(node: Node) -> bool:
    """False for arithmetic on sizes, for assertions, which ExecuTorch drops, and for non-operators."""
    operator = operator_of(node)
    return bool(operator and tensors_of(node)) and not is_sym_op(operator) and operator is not exit_unless


def is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for each in (node, *node.all_input_nodes) for tensor in tensors_of(each))


def kernels_in(plan: Any) -> list[str]:
    """Return the operators that an emitted method calls, but for those that every build has."""
    names = {f"{operator.name}.{operator.overload}".rstrip(".") for operator in plan.operators}
    return sorted(name for name in names if not name.startswith(_BUILT_IN))


@functools.cache
def _release() -> tuple[int, ...]:
    return tuple(map(int, version("executorch").split(".")[:2]))
