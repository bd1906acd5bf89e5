"""Lowering for a backend that this machine cannot run, and reading what is in the file."""

import exportslim
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import attribute_of, is_getitem, source_of


def lowered_and_verified(program, target, calls=None, **options):
    lowered = exportslim.lower(program, target, **options)
    exportslim.verify(program, lowered, calls)
    assert not lowered.report.lowering.missing_kernels
    return lowered


def delegates(lowered, method="forward"):
    calls = lowered.edge_programs[method].graph.nodes
    return [attribute_of(source_of(x)) for x in calls if "call_delegate" in str(x.target)]


def operators(program):
    return [label_of(x) for x in program.graph.nodes if x.op == "call_function" and not is_getitem(x)]


def state_of(program):
    return set(program.graph_signature.buffers_to_mutate.values())
