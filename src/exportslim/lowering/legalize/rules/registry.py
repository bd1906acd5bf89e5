"""The tables of rules. A rule is a function of tensors with its operator's signature.

It may return ``NotImplemented`` to decline a call, and None for a result that it does not compute. It is
traced on fake tensors, so it must not branch on a dynamic size; one that does is declined for it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypedDict, TypeVar

Rule: TypeAlias = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

# By the operator's full name, since a library that defines one may not be imported.
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}  # they get each complex operand as its two parts
LOOP_RULES: dict[str, Rule] = {}  # they emit control flow, so they run before bodies are cut out
# A rule in RULES is for calls that the runtime cannot run. These are for the others too.
PREFERRED: set[str] = set()


class Selection(TypedDict):
    """A result whose length depends on data: the values where the mask is true."""

    values: Any
    mask: Any


def legalizes(*operators: Any, table: dict[str, Rule] = RULES, preferred: bool = False) -> Callable[[_R], _R]:
    """Register a rule for operators. A preferred one is faster or closer to eager than their kernels."""
    names = [name if isinstance(name, str) else name.name() for name in operators]

    def register(rule: _R) -> _R:
        table.update(dict.fromkeys(names, rule))
        PREFERRED.update(names if preferred else ())
        return rule

    return register
