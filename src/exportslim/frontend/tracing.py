"""From a module to a program, and the edits that a program gets before it is lowered."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from exportslim.errors import ExportslimError, LoweringError, is_out_of_memory, summary_of
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import output_node, returned

aten = torch.ops.aten


@contextlib.contextmanager
def tracing(what: str) -> Iterator[None]:
    """Turn a failure of the model's own code, or of ``torch.export`` on it, into one message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ExportslimError) or is_out_of_memory(error):
            raise
        raise LoweringError(
            f"{what} cannot be exported as transformers has written it. {summary_of(error)}. "
            "Export it by hand with torch.export, and pass the result to exportslim optimize."
        ) from error


def trace(
    module: torch.nn.Module, example: tuple[Tensor, ...], dynamic_shapes: Any = None
) -> ExportedProgram:
    # A condition on a size that export cannot prove, such as that of a branch, then becomes an assertion.
    return torch.export.export(
        module, example, dynamic_shapes=dynamic_shapes, prefer_deferred_runtime_asserts_over_guards=True
    )


def with_last_row(program: ExportedProgram) -> ExportedProgram:
    """Return the program with its last output cut to the last token. The optimizer then computes no other."""
    editor = Editor(program)
    output = output_node(editor.module.graph)
    *written, logits = returned(editor.module.graph)
    build = Builder(editor, output, logits)
    last = build.call(aten.unsqueeze.default, build.call(aten.select.int, logits, 1, -1), 1)
    output.args = ((*written, last),)
    return editor.finish_program()


def signatures_of(programs: Mapping[str, ExportedProgram], outputs: Mapping[str, list[str]]) -> list[str]:
    """Return each method in words, such as ``forward(x: float32[1, <=64]) -> logits: float32[1, 2]``."""
    lines = []
    for method, program in programs.items():
        nodes, signature = {node.name: node for node in program.graph.nodes}, program.graph_signature
        given = (f"{name}: {_type_of(nodes[name].meta['val'], program)}" for name in signature.user_inputs)
        results = (_type_of(nodes[name].meta["val"], program) for name in signature.user_outputs)
        named = (f"{name}: {result}" for name, result in zip(outputs[method], results, strict=True))
        lines.append(f"{method}({', '.join(given)}) -> {', '.join(named)}")
    return lines


def _type_of(value: Tensor, program: ExportedProgram) -> str:
    largest = {symbol: bounds.upper for symbol, bounds in program.range_constraints.items()}
    sizes = (
        size if isinstance(size, int) else f"<={size.node.expr.xreplace(largest)}" for size in value.shape
    )
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]"
