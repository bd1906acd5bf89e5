"""The presets. This is the one place outside a backend's folder that names it."""

from collections.abc import Sequence

from exportslim.backends.arm.presets import ARM_PRESETS
from exportslim.backends.cadence.preset import CADENCE
from exportslim.backends.coreml.preset import COREML
from exportslim.backends.cortex_m.presets import CORTEX_M_PRESETS
from exportslim.backends.portable.preset import PORTABLE
from exportslim.backends.target import GENERIC, Pass, Target
from exportslim.backends.vulkan.preset import VULKAN
from exportslim.backends.xnnpack.preset import REWRITES, XNNPACK_PRESETS
from exportslim.backends.xnnpack.rewrites.integer_movement import wrap_integer_movement
from exportslim.errors import InputError

PRESETS = (
    {target.name: target for target in (GENERIC, PORTABLE, CADENCE, COREML, VULKAN)}
    | XNNPACK_PRESETS
    | ARM_PRESETS
    | CORTEX_M_PRESETS
)

# The options that ExecuTorch's builds for Android and iOS have on, by the runtime's name for each backend.
PHONE_OPTIONS = {"XnnpackBackend": {"weight_cache_enabled": True}}

# The presets' passes, which any target may ask for by name in ``extra_passes``.
BACKEND_PASSES: dict[str, Pass] = REWRITES


def get_target(target: Target | str) -> Target:
    """Return the preset of that name, or a ``Target`` as it is."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in PRESETS:
        raise InputError(f"There is no target {target!r}. Pass a Target, or one of: {', '.join(PRESETS)}.")
    return PRESETS[target]


def final_passes_of(target: Target) -> dict[str, Pass]:
    """Return the target's own, and the one that ``moves_quantized=False`` asks for."""
    implied = {} if target.moves_quantized else {"integer_movement": wrap_integer_movement}
    return {**target.final_passes, **implied}


def owner_of(partitioner: object, target: Target) -> Target:
    """Return the backend whose steps go with a partitioner. An unknown one is the target's or nobody's."""
    owners = (each for each in (target, *PRESETS.values()) if each.owns and each.owns(partitioner))
    return next(owners, GENERIC if target.owns else target)


def target_for(partitioners: Sequence[object], passes: Sequence[object], target: Target) -> Target:
    """Return the target whose rewrites and costs suit a user's partitioners. The first has the first pick.

    A preset's would be wrong for another backend. A target of the user's own is kept. With no partitioner,
    a pass may show that the program is for a library of kernels.
    """
    if target is not PRESETS.get(target.name) or not target.can_lower:
        return target
    if not partitioners:
        owners = (owner_of(each, GENERIC) for each in passes)
        return next((x for x in owners if x.library), GENERIC if target is GENERIC else PORTABLE)
    if target is GENERIC:
        return target
    owner = owner_of(partitioners[0], target)
    return owner if owner.owns else GENERIC
