"""The order of the stages of ``lower``, and the one function that runs them."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence

from torch.export import ExportedProgram

from exportslim.backends.target import Target
from exportslim.driver.dumps import listing_of
from exportslim.driver.manager import PassManager
from exportslim.errors import InputError
from exportslim.graph.nodes import tensors_of
from exportslim.graph.origins import copying_once
from exportslim.graph.private import fake_mode_of
from exportslim.lowering.diagnostics.failures import explained
from exportslim.lowering.job import Job, Stage
from exportslim.lowering.lowered import Lowered
from exportslim.lowering.private import forget_calls_on_modules, sizes_as_when_exported
from exportslim.lowering.request import Request
from exportslim.lowering.sizes.bounds import watch_bounds
from exportslim.lowering.stages.algorithms import choose_algorithms
from exportslim.lowering.stages.attention import bound_attention, loop_attention, skip_padding
from exportslim.lowering.stages.delegation import (
    backend_steps,
    compile_delegates,
    partition,
    record,
    run_partitioners,
    select_kernels,
    to_edge,
    unify_formats,
    user_passes,
)
from exportslim.lowering.stages.emission import diagnose, emit, patch, serialize, view_state
from exportslim.lowering.stages.experts import route_experts, split_experts
from exportslim.lowering.stages.leftovers import delegate_leftovers
from exportslim.lowering.stages.legalization import (
    fold_items,
    legalize,
    legalize_edge,
    legalize_leftovers,
    look_up_integers,
)
from exportslim.lowering.stages.memory import compare_with_stock, order_calls
from exportslim.lowering.stages.optimization import (
    optimize,
    optimize_edge,
    optimize_for_delegate,
    optimize_leftovers,
)
from exportslim.lowering.stages.precision import widen
from exportslim.lowering.stages.result import result_of
from exportslim.lowering.stages.state import (
    place_state,
    split_state,
    store_state,
    unify_state,
    update_in_place,
)
from exportslim.lowering.stages.structure import outline, prepare, stitch
from exportslim.pipeline import pass_names_of
from exportslim.progress import say
from exportslim.resources import require_disk_for

_log = logging.getLogger(__name__)

FRONT = [
    prepare,
    unify_state,
    fold_items,
    split_experts,
    split_state,
    widen,
    optimize,
    store_state,
    look_up_integers,
    loop_attention,
    outline,
    legalize,
]
EDGE = [to_edge, optimize_edge, user_passes, unify_formats, backend_steps]
REGIONS = [
    record,
    optimize_for_delegate,
    skip_padding,
    bound_attention,
    choose_algorithms,
    route_experts,
    partition,
]
COMPILE = [optimize_leftovers, compile_delegates]
BACKENDS = [record, select_kernels, run_partitioners, delegate_leftovers]
EMIT = [place_state, update_in_place, view_state, emit, patch, serialize]
BACK = [legalize_edge, order_calls, stitch, diagnose, *EMIT, compare_with_stock]

# A backend that writes its own delegate takes its regions in ATen, so that little goes to the edge dialect.
OWN_DELEGATE = [*FRONT, *REGIONS, legalize_leftovers, to_edge, *COMPILE, *BACK]
# The user's passes and ExecuTorch's partitioners must see the whole program in the edge dialect.
OWN_DELEGATE_AFTER_PASSES = [*FRONT, *EDGE, *REGIONS, *COMPILE, *BACK]
PARTITIONERS = [*FRONT, *EDGE, *BACKENDS, *BACK]

OPTIONAL_STAGES = list(dict.fromkeys(x.name for x in (*OWN_DELEGATE, *PARTITIONERS) if x.is_optional))


def lower_request(request: Request) -> tuple[Lowered, list[str]]:
    """Return the result of all the stages, and the warnings for the user."""
    require_disk_for(request.methods.values())
    modes = list(map(_fake_mode_of, request.methods.values()))
    try:
        with copying_once(), sizes_as_when_exported(modes):
            job = start(request)
            for _ in run(job, stages_for(request)):
                pass
            return result_of(job)
    finally:
        forget_calls_on_modules(modes)


def _fake_mode_of(program: ExportedProgram) -> object:
    return fake_mode_of([x for node in program.graph.nodes for x in tensors_of(node)])


def stages_for(request: Request) -> list[Stage]:
    has_passes = any(request.transform_passes.values()) or request.target.before_partitioning
    own = OWN_DELEGATE_AFTER_PASSES if has_passes else OWN_DELEGATE
    stages = own if request.delegate else PARTITIONERS
    return [stage for stage in stages if request.disabled.isdisjoint((stage.name, stage.belongs_to))]


def switches_of(target: Target) -> list[str]:
    """Return every name that ``disable`` takes: those of the passes, and then those of the stages."""
    return [*pass_names_of(target), *OPTIONAL_STAGES]


def check_switches(disabled: frozenset[str], targets: Iterable[Target]) -> None:
    known = list(dict.fromkeys(name for target in targets for name in switches_of(target)))
    if unknown := disabled.difference(known):
        raise InputError(f"There is no pass {min(unknown)!r}. The passes and stages are: {', '.join(known)}.")


def start(request: Request) -> Job:
    check_switches(request.disabled, request.targets.values())
    manager = PassManager(
        request.methods.values(), max_constant_growth=request.max_constant_growth, dump_dir=request.dump_dir
    )
    return Job(request, manager, dict(request.methods), request.backend_config)


def run(job: Job, stages: Sequence[Stage]) -> Iterator[Stage]:
    """Run the stages, and yield each when it is done, so that a caller can look at the job or stop."""
    check_bounds = watch_bounds(job.request.methods)
    with job.monitors:
        for number, stage in enumerate(stages, start=1):
            say(f"Stage {number} of {len(stages)}: {stage.name}")
            begun = time.perf_counter()
            with explained(f"run the stage {stage.name!r}", job.programs.values()):
                stage.run(job)
            check_bounds(stage.name)
            seconds = job.seconds[stage.name] = time.perf_counter() - begun
            _log.info(timing := f"The stage {stage.name} took {1e3 * seconds:.1f} ms")
            if job.manager.dumps:
                listings = (f"# {name}\n{listing_of(x.graph_module)}" for name, x in job.programs.items())
                job.manager.dumps.write(f"stage_{stage.name}", "\n".join(listings), f"# {timing}\n")
            yield stage
