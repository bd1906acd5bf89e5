"""The stages for the buffers that methods write."""

from dataclasses import replace

from exportslim.lowering.executorch import config
from exportslim.lowering.job import Job, stage
from exportslim.lowering.stages.invariants import state_is_in_buffers
from exportslim.lowering.state import first_values, names, sharing, storage
from exportslim.lowering.state.in_place import update_state_in_place


@stage(ensures=[state_is_in_buffers])
def unify_state(job: Job) -> None:
    """Give each written tensor one name, and decide whether the methods get one arena for them all."""
    names.check_nothing_written_was_folded(job.programs)
    job.programs = methods = names.with_state_in_buffers(job.programs)
    if len(methods) > 1 and names.tensors_by_name(methods) and _allocates_state(job):
        if config.has_default_planner(job.config):
            sharing.check_names_are_unambiguous(methods)
        if config.has_state_arena(job.config):
            sharing.check_can_share_by_name(methods)
        elif config.has_plain_planner(job.config) and not sharing.ambiguous_names(methods):
            job.config = config.with_state_arena(job.config)
        else:
            sharing.check_nothing_needs_sharing(methods)
    job.manager.survey(methods.values())


@stage(is_optional=True, belongs_to="layout")
def split_state(job: Job) -> None:
    """Make a buffer of each part of one that is only used part by part."""
    if may_store_otherwise(job):
        job.programs = storage.with_state_split(job.programs)
        job.manager.survey(job.programs.values())


@stage(is_optional=True, belongs_to="layout")
def store_state(job: Job) -> None:
    """Store each buffer in the form in which it is cheapest to read and to update."""
    if may_store_otherwise(job):
        permuted = storage.with_state_permuted(job.manager, job.programs)
        job.programs = storage.with_state_in_rows(job.manager, permuted)


@stage()
def place_state(job: Job) -> None:
    """Find which buffers are shared, and decide how each buffer gets its first value."""
    if config.has_state_arena(job.config):
        job.state_users = {name: list(held) for name, held in names.tensors_by_name(job.programs).items()}
        sharing.declare_as_written(job.programs)
    shared = {name: users for name, users in job.state_users.items() if len(users) > 1}
    job.facts["shared_state"] = tuple(shared)
    if shared and not config.has_state_arena(job.request.backend_config):
        job.warnings.append(sharing.warning_of_loaders(shared))
    for method, program in job.programs.items():
        if config.allocates_state(job.config, method):
            others = [name for name, users in job.state_users.items() if users != [method]]
            first_values.store_first_values(program, others, config.is_state_visible(job.config))
        else:
            first_values.check_all_start_at_zero(program)


@stage(is_optional=True)
def update_in_place(job: Job) -> None:
    """Have the emitter write part of a buffer in place. Only its passes see the copies that write back."""
    job.config = replace(job.config, passes=[*job.config.passes, update_state_in_place])


def state_for_the_runtime(job: Job) -> dict[str, str]:
    """Return the written buffers that no delegate may own, each with the reason.

    A delegate's own state starts at zero, and nothing outside that delegate can reach it.
    """
    reasons = {}
    for name, held in names.tensors_by_name({x: job.programs[x] for x in job.request.methods}).items():
        if len(held) > 1:
            reasons[name] = f"the methods {list(held)} share it"
        elif not all(map(first_values.starts_at_zero, held.values())):
            reasons[name] = "it would lose its first value"
        elif config.is_state_visible(job.config) or not _allocates_state(job):
            reasons[name] = "the application is to reach it"
    return reasons


def _allocates_state(job: Job) -> bool:
    return all(config.allocates_state(job.config, method) for method in job.request.methods)


def may_store_otherwise(job: Job) -> bool:
    """Return whether no application can see a buffer, and the methods are functional early enough."""
    return bool(job.request.delegate) and _allocates_state(job) and not config.is_state_visible(job.config)
