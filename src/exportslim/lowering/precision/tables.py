"""Tables in 16-bit floats, of which only the rows that are looked up should become float32."""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, dtype_of, name_of, source_of
from exportslim.ops.half import LOOKUPS, fits_float16, is_widening


def has_lookup_in_widened_table(program: ExportedProgram) -> bool:
    nodes = list(nodes_at_any_depth(program.graph_module))
    return any(map(is_widening, nodes)) and any(name_of(node) in LOOKUPS for node in nodes)


def with_rows_widened(editor: Editor) -> ExportedProgram:
    """Return the program with each cast of a table moved below its lookups."""
    for lookup in [node for node in editor.nodes() if name_of(node) in LOOKUPS]:
        if is_widening(cast := source_of(lookup)) and editor.stored(source_of(cast)) is not None:
            _look_up_in(editor, lookup, source_of(cast))
    for table in editor.module.graph.find_nodes(op="placeholder"):
        if any(map(is_widening, table.users)) and any(name_of(user) in LOOKUPS for user in table.users):
            _store_once(editor, table)
    return editor.finish_program()


def _store_once(editor: Editor, table: Node) -> None:
    """Make a table that a layer reads too float16. A delegate stores it so, and the file has one copy."""
    values = editor.constant(table)
    if values is None or values.dtype != torch.bfloat16 or values.dim() < 2 or not fits_float16(values):
        return
    readers = list(table.users)
    half = Builder(editor, readers[0]).constant(values.detach().half(), like=table)
    for reader in readers:
        if is_widening(reader):
            reader.replace_input_with(table, half)
        elif name_of(reader) in LOOKUPS and all(map(is_widening, reader.users)):
            for cast in list(reader.users):
                rows = Builder(editor, cast).rebuild(reader, {next(iter(arguments(reader))): half})
                cast.replace_input_with(reader, rows)
    erase_unused(editor, [*readers, table])


def _look_up_in(editor: Editor, lookup: Node, table: Node) -> None:
    builder = Builder(editor, lookup)
    rows = builder.rebuild(lookup, {next(iter(arguments(lookup))): table})
    editor.replace(lookup, builder.cast(rows, dtype_of(lookup)))
    erase_unused(editor, [lookup])
