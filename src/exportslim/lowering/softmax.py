"""The pass ``softmax`` once more before XNNPACK, since the target or ``disable`` may have left it out."""

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from exportslim.graph.editor import Editor
from exportslim.passes.softmax import exposed_softmaxes, on_three_axes


class ShieldSoftmax(ExportedProgramPassBase):
    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        if not exposed_softmaxes(program.graph):
            return ExportedProgramPassResult(program, False)
        editor = Editor(program)
        for softmax in exposed_softmaxes(editor.module.graph):
            editor.replace(softmax, on_three_axes(editor, softmax))
            editor.erase(softmax)
        return ExportedProgramPassResult(editor.finish_program(), True)
