"""Turning a failure in a stage into an error that says whose it is, and names the model's own line."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.errors import ExportslimError, LoweringError, PassError, summary_of
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import operator_of
from exportslim.report.lowering_facts import describe_call

# An error inside one of these is its caller's fault. The edge dialect only wraps torch's operators.
_LIBRARIES = ("torch", "sympy", "networkx", "numpy", "executorch.exir.dialects", *sys.stdlib_module_names)


@contextlib.contextmanager
def explained(step: str, programs: Iterable[ExportedProgram]) -> Iterator[None]:
    """Raise a crash of ours as a ``PassError`` and any other as a ``LoweringError``, with it as the cause.

    Args:
        step: What was being done, to follow "failed to".
        programs: Where to look for an operator that the message names.
    """
    try:
        yield
    except (ExportslimError, MemoryError, Warning):
        raise
    except Exception as error:
        causes = list(_causes(error))
        if deliberate := next((each for each in causes if isinstance(each, ExportslimError)), None):
            raise deliberate from deliberate.__cause__  # One of ExecuTorch's pass managers wrapped it.
        node = _node_in_hand(causes) or _node_named(causes, programs)
        call = f" at {describe_call(label_of(node), module_of(node), source_line_of(node))}" if node else ""
        name = f" (node {node.name})" if node else ""
        message = f"Failed to {step}{call}{name}: {summary_of(causes[-1])}."
        if _is_ours(causes):
            raise PassError(
                f"{message}\nThis is a bug in exportslim, or in a rule or target given to it."
            ) from error
        raise LoweringError(message) from error


def _is_ours(causes: list[BaseException]) -> bool:
    """Whether the innermost frame outside the libraries is ours, and not ExecuTorch's or the user's."""
    frames = (frame for error in causes for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [f"{frame.f_globals.get('__name__', 'torch')}." for frame in frames]  # FX's code has no name.
    libraries = tuple(f"{name}." for name in _LIBRARIES)
    return [name for name in modules if not name.startswith(libraries)][-1].startswith("exportslim.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and what it wraps, since each pass manager raises one of its own."""
    while error is not None:
        yield error
        error = error.__cause__


def _node_in_hand(causes: list[BaseException]) -> Node | None:
    """Return the call that the innermost frame was working on. Most errors do not say which it was."""
    for error in reversed(causes):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for name in ("node", "n"):
                if isinstance(node := frame.f_locals.get(name), Node) and node.op == "call_function":
                    return node
    return None


def _node_named(causes: list[BaseException], programs: Iterable[ExportedProgram]) -> Node | None:
    names = set(re.findall(r"\w+(?:::|\.)(?=(\w+))", " ".join(map(str, causes))))
    calls = (node for program in programs for node in nodes_at_any_depth(program.graph_module))
    return next(
        (node for node in calls if (op := operator_of(node)) and op.__name__.split(".")[0] in names), None
    )
