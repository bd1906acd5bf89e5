"""The stages that take the methods in, cut them into flat programs, and join those again."""

import functools

from torch.fx import Node

from exportslim.backends.registry import owner_of
from exportslim.graph import sizes
from exportslim.graph.nodes import tensors_of
from exportslim.lowering.delegate.partitioners import takes_control_flow
from exportslim.lowering.experts.products import is_grouped
from exportslim.lowering.flow import outlining, stitching
from exportslim.lowering.job import Job, stage
from exportslim.lowering.legalize.decomposition import with_early_rules, with_wrappers_inlined
from exportslim.lowering.legalize.rules.recurrent import RECURRENT_LAYERS
from exportslim.lowering.prepare.external import with_chosen_weights_tagged, with_tagged_weights_chosen
from exportslim.lowering.prepare.inputs import with_inputs_in_order
from exportslim.lowering.prepare.subclasses import with_subclasses_unwrapped
from exportslim.lowering.stages.invariants import is_edge, is_flat_for_own_delegate, is_whole


@stage()
def prepare(job: Job) -> None:
    """Unwrap subclasses and wrappers, tag the external weights, and make every loop explicit."""
    for method, program in job.programs.items():
        keeps = functools.partial(_waits, is_partitioned=bool(job.partitioners_of(method)))
        program = with_chosen_weights_tagged(
            with_subclasses_unwrapped(with_inputs_in_order(program)), job.config
        )
        program = with_early_rules(with_wrappers_inlined(program), keeps, job.request.kernels)
        job.programs[method] = outlining.with_control_flow_exposed(program)
    job.config = with_tagged_weights_chosen(job.config, list(job.programs.values()))


@stage(ensures=[is_flat_for_own_delegate])
def outline(job: Job) -> None:
    """Make each body of control flow a program of its own, unless a backend wants the control flow whole."""
    for method, program in job.programs.items():
        target = job.target_of(method)
        takers = [each for each in job.partitioners_of(method) if owner_of(each, target).takes_control_flow]
        job.outlines[method] = (
            outlining.Piece(method, program, [])
            if takes_control_flow(takers, program)
            else outlining.outline(method, program, frozenset(job.manager.written))
        )
    job.programs = {piece.name: piece.program for top in job.outlines.values() for piece in top.with_bodies()}


@stage(ensures=[is_whole, is_edge])
def stitch(job: Job) -> None:
    job.programs = {method: stitching.stitch(top, job.programs) for method, top in job.outlines.items()}


def _waits(node: Node, is_partitioned: bool) -> bool:
    """Return whether a later stage wants a call that an early rule would rewrite."""
    return is_grouped(node) or (is_partitioned and _is_fixed_recurrence(node))


def _is_fixed_recurrence(node: Node) -> bool:
    """Return whether a partitioner should see the call. It may take the layer whole, and few take a loop."""
    return node.target in RECURRENT_LAYERS and all(sizes.is_static(*x.shape) for x in tensors_of(node))
