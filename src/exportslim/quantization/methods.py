"""The methods of a model. They are quantized together, since they may share weights and state."""

from collections.abc import Collection

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.editor import Editor


class Method:
    """A program that is analysed once and copied for each plan. Layers and ranges refer to its ``nodes``."""

    def __init__(self, name: str, program: ExportedProgram, written: Collection[str]):
        self.name, self.program, self._written = name, program, written
        self.editor = Editor(program, written)
        self.nodes = list(self.editor.nodes())

    def editor_of(self, program: ExportedProgram) -> Editor:
        """Return an editor of a form of this method, which knows the state that any method writes."""
        return Editor(program, self._written)

    def copy(self) -> tuple[Editor, dict[Node, Node]]:
        """Return an editor of a new copy, and its node for each of ``nodes``."""
        editor = self.editor_of(self.program)
        return editor, dict(zip(self.nodes, list(editor.nodes()), strict=True))
