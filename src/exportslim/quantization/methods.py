"""The methods of a model. They are quantized together, since they may share weights and state."""

from collections.abc import Collection

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.verification.execution import Programs, written_by_any


class Method:
    """A program that is analysed once and copied for each plan. Layers and ranges refer to its ``nodes``."""

    def __init__(self, name: str, program: ExportedProgram, written: Collection[str]):
        self.name, self.program, self._written = name, program, written
        self.editor = Editor(program, written)
        self.nodes = list(self.editor.nodes())

    def copy(self) -> tuple[Editor, dict[Node, Node]]:
        """Return an editor of a new copy, and its node for each of ``nodes``."""
        editor = Editor(self.program, self._written)
        return editor, dict(zip(self.nodes, list(editor.nodes()), strict=True))


def share_nonzero_state(programs: Programs) -> bool:
    """Whether several methods have a written buffer that does not start at zero."""
    held = [{**program.state_dict, **program.constants} for program in programs.values()]
    holders = ([each[name] for each in held if name in each] for name in written_by_any(programs))
    return any(len(tensors) > 1 and tensors[0].any() for tensors in holders)
