"""Run a softmax on three axes wherever its four could lie channels-last.

XNNPACK's backend carries a convolution's layout on to its readers, and then normalizes the last axis in
memory. That is the channels, and not the axis that was asked for.
"""

import re

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportslim.graph import sizes, strides
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, name_of, shape_of, source_of, tensors_of

_WANTS_CHANNELS_LAST = re.compile(r"convolution|pool|upsample|batch_norm|prelu|^(mean|a?max)$")
_WANTS_CHANNELS_FIRST = ("view", "linear")


class ShieldSoftmax(ExportedProgramPassBase):
    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        if not _exposed_softmaxes(program.graph):
            return ExportedProgramPassResult(program, False)
        editor = Editor(program)
        for softmax in _exposed_softmaxes(editor.module.graph):
            builder, shape = Builder(editor, softmax), shape_of(softmax)
            rows = builder.reshape(source_of(softmax), [sizes.product(shape[:2]), *shape[2:]])
            editor.replace(softmax, builder.reshape(builder.softmax(rows, -1), shape))
            editor.erase(softmax)
        return ExportedProgramPassResult(editor.finish_program(), True)


def _exposed_softmaxes(graph: Graph) -> list[Node]:
    turned: dict[Node, None] = {}
    for node in graph.nodes:
        name, images = name_of(node), [tensor for tensor in tensors_of(node) if _is_image(tensor)]
        if images and name not in _WANTS_CHANNELS_FIRST:
            turns = _WANTS_CHANNELS_LAST.search(name) or strides.is_channels_last(images[0])
            if turns or not turned.keys().isdisjoint(node.all_input_nodes):
                turned[node] = None
    return [node for node in turned if name_of(node) == "_softmax" and arguments(node)["dim"] in (-1, 3)]


def _is_image(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not sizes.is_empty(tensor.shape)
