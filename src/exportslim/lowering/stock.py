"""Lowering as ExecuTorch ships it: the baseline for every comparison."""

from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from exportslim.backends.target import Target
from exportslim.extras import require_executorch
from exportslim.graph.editor import Editor


def lower_stock(
    program: ExportedProgram | Mapping[str, ExportedProgram], target: Target | str = "xnnpack", **options: Any
) -> bytes:
    """Return the file that ExecuTorch's own flow gives. It takes the options of ``lower``."""
    require_executorch()
    from exportslim.lowering.executorch.config import CompileConfig
    from exportslim.lowering.executorch.emission import lowered_by_stock
    from exportslim.lowering.request import make_request

    options["compile_config"] = options.get("compile_config") or CompileConfig()
    request = make_request(program, target, **options)
    if request.delegate:
        request = make_request(program, request.delegate.stock_target, **options)
    # These are unedited copies, since ExecuTorch edits the programs that it is given.
    methods = {name: Editor(method).finish_program() for name, method in request.methods.items()}
    return lowered_by_stock(
        methods,
        request.backend_config,
        transform_passes=request.transform_passes if any(request.transform_passes.values()) else None,
        partitioner=request.partitioners,
        constant_methods=request.constant_methods,
        compile_config=request.compile_config,
    )
