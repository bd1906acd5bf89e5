"""What the tests of rewrites share.

    rewrite = optimized(lambda x: x.exp()[:1], randn(4, 3), dialect=dialect, by="slices")
    assert rewrite.shapes("exp") == [(1, 3)]

``optimized`` and ``unchanged`` both check with ``verify`` that the program still does the same:
values, writes, aliases, memory formats, random draws, and other sizes of dynamic dimensions.
"""

import copy
import functools
import importlib.util
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.fx import GraphModule

import exportslim
from exportslim.graph.copying import same_structure
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import tensors_of
from exportslim.graph.sizes import hint

needs_executorch = pytest.mark.skipif(not importlib.util.find_spec("executorch"), reason="needs ExecuTorch")
every_dialect = pytest.mark.parametrize(
    "dialect", ["aten", "core", pytest.param("edge", marks=needs_executorch)]
)


class Model(nn.Module):
    """``body(model, *inputs)`` over layers and parameters. Plain tensors become buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def weight(*shape):
    return nn.Parameter(randn(*shape))


def export(model, *inputs, dialect="aten", dynamic=None):
    """A function of the inputs, or a module, in ``aten``, ``core`` or ``edge``.

    ``dynamic`` has an entry for each input: None, or a dict from axis to ``Dim``.
    """
    torch.compiler.reset()  # control-flow operators compile their bodies, and remember earlier shapes
    module = copy.deepcopy(model) if isinstance(model, nn.Module) else Model(lambda _, *xs: model(*xs))
    if dynamic is not None:
        dynamic = (tuple(dynamic),) if isinstance(module, Model) else tuple(dynamic)
    program = torch.export.export(module, copy.deepcopy(inputs), dynamic_shapes=dynamic)
    if dialect == "edge":
        exir = pytest.importorskip("executorch.exir")
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge(program, compile_config=config).exported_program()
    assert dialect in ("aten", "core"), dialect
    return program.run_decompositions(dict(_core_table())) if dialect == "core" else program


@functools.cache
def _core_table():
    """Making it is half the time that decomposing a small program takes."""
    return torch.export.default_decompositions().materialize()


def calls(program, *names):
    """The calls of these operators at any depth, or of all. ``permute`` is also ``permute_copy``."""
    root = program if isinstance(program, GraphModule) else program.graph_module
    graphs = [module.graph for module in root.modules() if isinstance(module, GraphModule)]
    found = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return [node for node in found if not names or label_of(node) in names]


def count(program, *names):
    return len(calls(program, *names))


def shapes(program, *names):
    """The shape of each such call's first result, at the example's sizes."""
    return [tuple(map(hint, tensors_of(node)[0].shape)) for node in calls(program, *names)]


@dataclass
class Rewrite:
    before: torch.export.ExportedProgram
    after: torch.export.ExportedProgram
    report: exportslim.Report

    def calls(self, *names):
        return calls(self.after, *names)

    def count(self, *names):
        return count(self.after, *names)

    def shapes(self, *names):
        return shapes(self.after, *names)

    def reasons(self, pass_name):
        """Why a pass left nodes alone, as one text."""
        return "\n".join(note.text for note in self.report.reasons if note.pass_name == pass_name)

    def changed_by(self, pass_name):
        return any(note.pass_name == pass_name for note in self.report.changes)


def checked(model, *inputs, dialect="aten", dynamic=None, target="generic", disable=(), calls=None):
    """Optimize a function, a module or a program, and verify the result, on ``calls`` if given."""
    is_program = isinstance(model, torch.export.ExportedProgram)
    program = model if is_program else export(model, *inputs, dialect=dialect, dynamic=dynamic)
    result = exportslim.optimize(program, target, disable=disable)
    result.program.validate()
    exportslim.verify(program, result.program, calls)
    return Rewrite(program, result.program, result.report)


def optimized(model, *inputs, by=None, **options):
    """As ``checked``, and the graph must have changed: through the pass ``by``, if one is named."""
    rewrite = checked(model, *inputs, **options)
    is_the_same = same_structure(rewrite.before.graph_module, rewrite.after.graph_module)
    assert not is_the_same, f"nothing changed:\n{rewrite.after.graph}\n{rewrite.report.reasons}"
    assert by is None or rewrite.changed_by(by), f"{by} changed nothing:\n{rewrite.after.graph}"
    return rewrite


def unchanged(model, *inputs, by=None, **options):
    """As ``checked``, and the pass ``by`` must have changed nothing. With none named, no pass may."""
    rewrite = checked(model, *inputs, **options)
    assert not (rewrite.changed_by(by) if by else rewrite.report.changes), str(rewrite.after.graph)
    return rewrite
