"""All that imports ExecuTorch. This file does not, so that its absence shows only in a call."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from exportslim.backends.target import Target
from exportslim.extras import require_executorch
from exportslim.lowering.lowered import Lowered

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig

    from exportslim.lowering.kernels.operator_list import OperatorList
    from exportslim.lowering.request import Partitioners, Programs

__all__ = ["Lowered", "lower"]


def lower(
    program: Programs,
    target: Target | str = "xnnpack",
    *,
    partitioner: Partitioners | None = None,
    transform_passes: Any = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    backend_config: ExecutorchBackendConfig | None = None,
    disable: Collection[str] = (),
    generate_etrecord: bool = False,
    max_constant_growth: int | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    kernels: OperatorList | None = None,
) -> Lowered:
    """Optimize a program, or a dict of methods, and lower it for the stock ExecuTorch runtime."""
    require_executorch()
    from exportslim.lowering.request import make_request
    from exportslim.lowering.steps import lower_request

    options = (partitioner, transform_passes, constant_methods, compile_config, backend_config)
    return lower_request(
        make_request(program, target, *options, generate_etrecord, kernels),
        disable,
        max_constant_growth=max_constant_growth,
        dump_dir=dump_dir,
    )
