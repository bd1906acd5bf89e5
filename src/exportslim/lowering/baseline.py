"""Carrying out a request as ExecuTorch ships it, with none of our stages, hooks or patches."""

from dataclasses import replace
from typing import NamedTuple

from exportslim.backends.registry import owner_of
from exportslim.graph.editor import Editor
from exportslim.lowering.delegate.partitioners import Monitors, WatchedPartitioner
from exportslim.lowering.diagnostics.facts import delegates_of
from exportslim.lowering.executorch.emission import delegated_by_stock
from exportslim.lowering.executorch.patches.arenas import planned_bytes
from exportslim.lowering.request import Request
from exportslim.report.lowering_facts import StockFacts


class Baseline(NamedTuple):
    buffer: bytes
    facts: StockFacts


def by_stock(request: Request, monitors: Monitors) -> Baseline:
    # These are unedited copies, since ExecuTorch edits the programs that it is given.
    methods = {name: Editor(method).finish_program() for name, method in request.methods.items()}
    passes, config = request.transform_passes, request.compile_config
    if (library := request.target.library) and not any(passes.values()):
        passes = {name: list(library.stock_passes(method)) for name, method in methods.items()}
        config = replace(config, preserve_ops=list(request.target.keeps))
    partitioners = {
        name: [WatchedPartitioner(x, monitors.of(owner_of(x, request.targets[name]))) for x in listed]
        for name, listed in request.partitioners.items()
    }
    edge = delegated_by_stock(methods, passes, partitioners, request.constant_methods, config)
    figures = monitors.facts(delegates_of({name: edge.exported_program(name) for name in methods}))
    emitted = edge.to_executorch(request.backend_config)
    memory = planned_bytes(emitted.executorch_program)
    return Baseline(emitted.buffer, StockFacts(len(emitted.buffer), memory, figures.get("npu_sram_bytes")))
