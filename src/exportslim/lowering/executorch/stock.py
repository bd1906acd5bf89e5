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
    """Takes the options of ``lower``, but for ``disable``."""
    require_executorch()
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    from exportslim.lowering.request import make_request

    options["compile_config"] = options.get("compile_config") or EdgeCompileConfig()
    request = make_request(program, target, **options)
    edge = to_edge_transform_and_lower(
        # Unedited copies, since ExecuTorch edits the programs that it is given.
        {name: Editor(method).finish_program() for name, method in request.methods.items()},
        transform_passes=request.transform_passes if any(request.transform_passes.values()) else None,
        partitioner={name: _partitioners(request, name) for name in request.methods},
        constant_methods=request.constant_methods,
        compile_config=request.compile_config,
    )
    return edge.to_executorch(request.backend_config).buffer


def _partitioners(request: Any, method: str) -> list[Any]:
    target = request.targets[method]
    if target.delegate is None:
        return request.partitioners[method]
    return list(target.delegate(target, frozenset()).stock_partitioners(request.methods[method]))
