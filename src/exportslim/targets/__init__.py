"""The presets, by name."""

from exportslim.errors import InputError
from exportslim.targets.arm import ARM_PRESETS
from exportslim.targets.cadence import CADENCE
from exportslim.targets.portable import PORTABLE
from exportslim.targets.target import Target
from exportslim.targets.xnnpack import XNNPACK

GENERIC = Target("generic")
PRESETS = {target.name: target for target in (GENERIC, PORTABLE, XNNPACK, CADENCE)} | ARM_PRESETS


def get_target(target: Target | str) -> Target:
    """The preset of that name; a ``Target`` as it is."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in PRESETS:
        raise InputError(f"There is no target {target!r}. Pass a Target, or one of: {', '.join(PRESETS)}.")
    return PRESETS[target]
