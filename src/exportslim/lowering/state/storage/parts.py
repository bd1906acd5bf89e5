"""Scalar replacement of aggregates: a buffer that is only ever used part by part becomes one buffer a part.

    cache[layer, 0].index_copy_(...)    ->    cache_3_0.index_copy_(...)

Functional form would rebuild the whole for each write, so this comes before it.
"""

from collections.abc import Mapping

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.analysis.aliases import written_state
from exportslim.graph import private
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, is_tensor, name_of, placeholders, rank_of, shape_of, value_of
from exportslim.lowering.state.storage.buffers import Buffer, buffers_of
from exportslim.ops import effects


def with_state_split(methods: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    written = set().union(*map(written_state, methods.values()))
    buffers = [buffer for program in methods.values() for buffer in buffers_of(program, written)]
    names = {buffer.name for buffer in buffers} - {
        each.name for each in buffers if not _is_used_in_parts(each)
    }
    if not names or any(effects.reads_strides(x) for each in methods.values() for x in each.graph.nodes):
        return dict(methods)
    return with_state_split(
        {method: _split(program, names) for method, program in methods.items()}
    )  # a rank lower


def _is_used_in_parts(buffer: Buffer) -> bool:
    def is_part(user: Node) -> bool:
        args = arguments(user)
        return name_of(user) == "select" and args["dim"] == 0 and isinstance(args["index"], int)

    node = buffer.node
    is_stack = (
        _owns_its_memory(node) and rank_of(node) > 2 and value_of(node).is_contiguous() and not buffer.results
    )
    return is_stack and all(is_part(user) and effects.may_alias(user) for user in node.users)


def _owns_its_memory(buffer: Node) -> bool:
    storages = [private.storage_id(value_of(x)) for x in placeholders(buffer.graph) if is_tensor(x)]
    return storages.count(private.storage_id(value_of(buffer))) == 1


def _split(program: ExportedProgram, names: set[str]) -> ExportedProgram:
    editor = Editor(program)
    assert editor.signature
    for buffer in list(buffers_of(program, names, editor.module.graph)):
        parts: dict[int, Node] = {}
        for select in list(buffer.node.users):
            index = arguments(select)["index"] % shape_of(buffer.node)[0]
            if index not in parts:
                first = editor.signature.first_value(buffer.node)[index].clone()
                parts[index] = editor.signature.add_buffer(f"{buffer.name}_part_{index}", first, buffer.node)
                parts[index].meta["val"] = editor.blank(first, first.shape)
            editor.replace(select, parts[index])
            editor.erase(select)
        editor.erase(buffer.node)
    return editor.finish_program()
