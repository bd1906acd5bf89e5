"""Lowering as ExecuTorch ships it: the baseline for every comparison."""

from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from exportslim.backends.registry import get_target
from exportslim.backends.target import Target
from exportslim.extras import require_executorch


def lower_stock(
    program: ExportedProgram | Mapping[str, ExportedProgram], target: Target | str = "xnnpack", **options: Any
) -> bytes:
    """Return the file that ExecuTorch's own flow gives. It takes the options of ``lower``."""
    require_executorch()
    from exportslim.lowering.baseline import by_stock
    from exportslim.lowering.delegate.partitioners import Monitors
    from exportslim.lowering.executorch.config import CompileConfig
    from exportslim.lowering.request import make_request

    if not get_target(target).library:  # A library's kernels do not pass ExecuTorch's default check.
        options["compile_config"] = options.get("compile_config") or CompileConfig()
    request = make_request(program, target, **options)
    if request.delegate:
        request = make_request(program, request.delegate.stock_target, **options)
    with Monitors() as monitors:
        return by_stock(request, monitors).buffer
