"""Control flow: against stock, stock with ``linear`` kept whole, and the same work written flat."""

from collections.abc import Callable

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import ExportedProgram

import exportslim
from benchmarks.cases.case import Case
from benchmarks.cases.control_flow import CONTROL_FLOW, FLAT, REAL, Operators
from benchmarks.suites.suite import FAILS, Cells, Settings, Suite, failures
from exportslim.benchmarking.comparison import OURS, STOCK, Comparison
from exportslim.graph.editor import Editor
from exportslim.lowering.stock import lower_stock
from exportslim.report import units

_PRESERVED, _FLAT = "stock with `linear` preserved", "the flat form"


def _lower_preserving_linear(program: ExportedProgram) -> bytes:
    """The runtime's own ``linear`` kernel is far faster than the operators that it decomposes into.

    Only ``to_edge`` keeps it in bodies; ``to_edge_transform_and_lower`` does not.
    """
    config = EdgeCompileConfig(preserve_ops=[torch.ops.aten.linear.default])
    edge = to_edge(Editor(program).finish_program(), compile_config=config)  # on a copy, which it edits
    return edge.to_backend(XnnpackPartitioner()).to_executorch().buffer


def _measure(build: Callable[[Operators], Case], settings: Settings) -> Cells:
    with torch.random.fork_rng(devices=[]):  # so that both forms have the same weights
        flat = build(FLAT).export()
    program = build(REAL).export()
    comparison = Comparison(program, settings.threads[0])
    comparison.add_baseline(STOCK, lower_stock)
    comparison.add_baseline(_PRESERVED, _lower_preserving_linear)
    comparison.add_baseline(_FLAT, lambda _: lower_stock(flat))
    exportslim.verify(program, comparison.add_ours())
    comparison.measure(settings.rounds)
    ours, weights = comparison.entries[OURS], sum(tensor.nbytes for tensor in program.state_dict.values())
    return {
        "exportslim's speedup": {
            "Latency": units.duration(ours.latency.median),
            **{
                f"Over {name}": comparison.speedup(OURS, name) or FAILS for name in (STOCK, _PRESERVED, _FLAT)
            },
            "File / weights": f"{len(ours.pte) / weights:.2f}",
        },
        **failures(comparison.failures),
    }


FLOW = Suite("Control flow", CONTROL_FLOW, _measure)
