"""What lowering knows of particular backends. None is imported before it is needed."""

from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.lowering.arm.presets import arm_partitioner
from exportslim.targets import Target
from exportslim.targets.arm import ARM_PRESETS


def default_partitioners(target: Target, program: ExportedProgram) -> list[Partitioner]:
    if target.name in ("generic", "portable"):
        return []
    if target.name == "xnnpack":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]
    if target.name in ARM_PRESETS:
        return [arm_partitioner(target.name, program)]
    raise InputError(
        f"The target {target.name!r} has no partitioner of its own. Use optimize and the backend's own "
        "compiler, or pass partitioner=[...] to lower; an empty list means the portable kernels."
    )


def belongs_to(backend: str, partitioner: Partitioner) -> bool:
    """Whether a partitioner is one of ``executorch.backends.<backend>``, or derives from one."""
    package = f"executorch.backends.{backend}."
    return any(base.__module__.startswith(package) for base in type(partitioner).__mro__)
