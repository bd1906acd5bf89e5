"""The table of legalization rules. ``docs/extending.md`` says how to write one."""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, TypeVar

from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, operator_of
from exportslim.lowering.kernels import is_complex

Function: TypeAlias = Callable[..., Any]
Operands: TypeAlias = tuple[Sequence[Any], dict[str, Any]]
_F = TypeVar("_F", bound=Function)

ANY_OPERATOR = "*"


class RuleKind(enum.IntEnum):
    """Which calls a rule is for. The rules for a call are tried in this order."""

    EARLY = enum.auto()  # Illegal calls, before the optimizer runs and bodies are cut out. It may emit loops.
    STRIDES = enum.auto()  # Calls that depend on eager's strides, before any other rule changes those.
    ALWAYS = enum.auto()  # Every call that matches.
    PREFERRED = enum.auto()  # Legal calls too, if all that comes of the rule is legal.
    NEEDED = enum.auto()  # Illegal calls.
    REPAIR = enum.auto()  # Calls that run into a limit of their kernel, in any supported release.
    FALLBACK = enum.auto()  # Illegal calls, if all that comes of the rule is legal.
    LAST = enum.auto()  # Complex tensors that are left when no rule needs their parts any more.


@dataclass(frozen=True)
class Rule:
    """One way to rewrite calls.

    Attributes:
        function: It is traced on fake tensors, and the trace replaces the call. It may return
            ``NotImplemented`` to decline, and None for a result that it does not compute. A function that
            branches on a dynamic size is declined for that call.
        matches: Whether the rule is for a call.
        operands: Returns the function's arguments for a call that matches, or None to decline it.
        is_required: Whether the rule applies even to a call that a backend would keep, since ``to_edge`` or
            the backend would get that call wrong.
    """

    function: Function
    kind: RuleKind
    matches: Callable[[Node], object]
    operands: Callable[[Editor, Node], Operands | None]
    is_required: bool


class Selection(TypedDict):
    """A result whose length depends on data: the values where the mask is true."""

    values: Any
    mask: Any


# The keys are names, since the library that defines an operator may not be imported.
RULES: dict[str, list[Rule]] = defaultdict(list)


def is_real(node: Node) -> bool:
    return not is_complex(node)


def of_any_dtype(node: Node) -> bool:
    """Match complex calls too, as a rule may that only moves elements and calls other operators."""
    return True


def legalizes(
    *operators: Any,
    kind: RuleKind = RuleKind.NEEDED,
    matches: Callable[[Node], object] = is_real,
    operands: Callable[[Editor, Node], Operands | None] = lambda _, node: (node.args, dict(node.kwargs)),
    is_required: bool = False,
) -> Callable[[_F], _F]:
    """Register a function as a rule. By default it takes the arguments of the call that it replaces.

    Args:
        operators: Each is an overload, its full name (``aten::sort.stable``), the name that all overloads
            share (``sort``), or ``ANY_OPERATOR``.
    """

    def register(function: _F) -> _F:
        for operator in operators:
            name = operator if isinstance(operator, str) else operator.name()
            RULES[name].append(Rule(function, kind, matches, operands, is_required))
        return function

    return register


def rules_for(node: Node) -> list[Rule]:
    """Return the rules for a call's operator by kind, and within a kind the most specific first."""
    if operator := operator_of(node):
        names = [operator.name(), name_of(node), ANY_OPERATOR]
    else:
        names = [getattr(node.target, "__name__", "")] if node.op == "call_function" else []
    found = (rule for name in dict.fromkeys(names) for rule in RULES.get(name, ()))
    return sorted(found, key=lambda rule: rule.kind)
