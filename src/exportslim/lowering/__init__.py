"""``lower``. This file imports no ExecuTorch, so that its absence shows only in a call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from exportslim.backends.target import Target
from exportslim.errors import LoweringWarning
from exportslim.extras import require_executorch
from exportslim.isolation import isolated
from exportslim.lowering.lowered import Lowered

if TYPE_CHECKING:
    from exportslim.lowering.executorch.config import BackendConfig, CompileConfig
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
    compile_config: CompileConfig | None = None,
    backend_config: BackendConfig | None = None,
    disable: Collection[str] = (),
    generate_etrecord: bool = False,
    max_constant_growth: int | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    kernels: OperatorList | None = None,
) -> Lowered:
    """Optimize a program, or a dict of methods, and lower it for the stock ExecuTorch runtime."""
    require_executorch()
    with isolated():
        from exportslim.lowering import pipeline
        from exportslim.lowering.request import make_request

        request = make_request(
            program,
            target,
            partitioner=partitioner,
            transform_passes=transform_passes,
            constant_methods=constant_methods,
            compile_config=compile_config,
            backend_config=backend_config,
            disable=disable,
            generate_etrecord=generate_etrecord,
            max_constant_growth=max_constant_growth,
            dump_dir=dump_dir,
            kernels=kernels,
        )
        lowered, messages = pipeline.lower_request(request)
    for message in messages:
        warnings.warn(message, LoweringWarning, stacklevel=2)
    return lowered
