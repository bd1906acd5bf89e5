"""Which partitioners each preset lowers with."""

from executorch.exir.backend.partitioner import Partitioner

from exportslim.errors import InputError
from exportslim.targets import Target


def default_partitioners(target: Target) -> list[Partitioner]:
    if target.name in ("generic", "portable"):
        return []
    if target.name == "xnnpack":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]
    raise InputError(
        f"The target {target.name!r} has no partitioner of its own. "
        "Pass partitioner=[...], or partitioner=[] to run on the portable kernels."
    )
