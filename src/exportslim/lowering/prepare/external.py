"""Weights that go to a ``.ptd``. Users swap and share those files, so no pass may take one for final.

ExecuTorch has two ways to ask: a tag on the weight, which delegates read, and ``external_constants`` in the
backend's configuration, which is applied to what no delegate took. Here each implies the other.
"""

from dataclasses import replace

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import placeholders
from exportslim.graph.signature import external_tag_of, tagged_external
from exportslim.lowering.executorch.config import BackendConfig

_DEFAULT_FILE = "_default_external_constant"  # as ExecuTorch calls it


def with_chosen_weights_tagged(program: ExportedProgram, config: BackendConfig) -> ExportedProgram:
    if not (choose := config.external_constants):
        return program
    editor = Editor(program)
    for node in placeholders(editor.module.graph):
        if _is_weight(editor, node) and (tag := choose(node) if callable(choose) else _DEFAULT_FILE):
            node.meta["custom"] = {
                **node.meta.get("custom", {}),
                "delegate_constant_tag": tag,
                "external_by_name": True,
            }
    return editor.finish_program()


def with_tagged_weights_chosen(config: BackendConfig, programs: list[ExportedProgram]) -> BackendConfig:
    """Return the configuration that sends each tagged weight, and no constant of ours, to its file."""
    if not any(map(tagged_external, programs)):
        return config
    return replace(config, external_constants=external_tag_of)


def _is_weight(editor: Editor, node: Node) -> bool:
    """ExecuTorch keeps the literals of the model's code in the ``.pte``."""
    return editor.constant(node) is not None and "lifted_tensor" not in node.name
