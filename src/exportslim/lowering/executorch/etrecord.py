"""The ``ETRecord``, by which ExecuTorch's tools lead from an event of a run back to the model's source."""

from collections.abc import Iterator, Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of
from exportslim.graph.nodes import attribute_of, source_of

_HANDLE = "debug_handle"


def link_to_record(program: ExportedProgram, recorded: ExportedProgram) -> None:
    """Give each call the debug handle of a recorded call from the same place in the model.

    The record was converted on the side, so its handles are numbered apart. Handles are not in the file.
    """
    handles: dict[tuple[str, ...], int] = {}
    for node in filter(lambda node: _HANDLE in node.meta, _calls(recorded)):
        handles.setdefault((*_place_of(node), label_of(node)), node.meta[_HANDLE])
        handles.setdefault(_place_of(node), node.meta[_HANDLE])
    for node in _calls(program):
        node.meta[_HANDLE] = handles.get((*_place_of(node), label_of(node)), handles.get(_place_of(node)))


def make_etrecord(
    exported: Mapping[str, ExportedProgram],
    recorded: Mapping[str, ExportedProgram],
    emitted: ExecutorchProgramManager,
    config: EdgeCompileConfig,
) -> Any:
    from executorch.devtools.etrecord import ETRecord

    record = ETRecord()
    record.add_exported_program(exported)
    record.add_edge_dialect_program(EdgeProgramManager(dict(recorded), compile_config=config))
    record.add_executorch_program(emitted)
    return record


def _calls(program: ExportedProgram) -> Iterator[Node]:
    for node in nodes_at_any_depth(program.graph_module):
        if node.target is executorch_call_delegate:
            yield from _calls(attribute_of(source_of(node)).original_module)
        elif node.op == "call_function":
            yield node


def _place_of(node: Node) -> tuple[str, str]:
    return node.meta.get("stack_trace") or "", module_of(node)
