"""Putting CMSIS-NN's kernels into an edge program, by the passes of ExecuTorch's backend.

The kernels read images with the channels last. If a program's tensors all lie so in memory, they are read as
they are. Otherwise the backend puts a transpose on each side of each kernel, and the optimizer cancels them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.cortex_m import patterns
from exportslim.backends.cortex_m.tools import backend_module
from exportslim.backends.quantization import refuse_foreign_quantization
from exportslim.graph import strides
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    dtype_of,
    is_tensor,
    name_of,
    operator_of,
    rank_of,
    source_of,
    value_of,
)
from exportslim.ops.elementwise import is_pointwise
from exportslim.ops.families import order_of
from exportslim.ops.qdq import chooses_parameters, is_conversion, is_dequantize, is_quantize

NAMESPACE = "cortex_m"
MAX_RANK = 4

_ON_IMAGES = patterns.POOLS | {"convolution"}
_BREAK_RETRACING = ("linear", "bmm", "_softmax")
# Each is a function, since the quantized operators are defined only once a program has them.
_GENERIC_PERMUTES = {f"{NAMESPACE}::transpose": lambda: torch.ops.aten.permute.default}
_GENERIC_CONVERSIONS = {
    f"{NAMESPACE}::quantize_per_tensor": lambda: torch.ops.quantized_decomposed.quantize_per_tensor.default,
    f"{NAMESPACE}::dequantize_per_tensor": lambda: (
        torch.ops.quantized_decomposed.dequantize_per_tensor.default
    ),
}


@dataclass(frozen=True)
class CmsisNn:
    processor: str

    def select(self, program: ExportedProgram) -> ExportedProgram:
        if _has_kernels(program):
            return program  # The user's own passes have done it.
        program = Editor(program).finish_program()
        patterns.check_marks(program.graph)
        refuse_foreign_quantization(program, self.processor, _is_foreign)
        converts_layouts = needs_contiguous(program)
        # The passes for layouts retrace a graph that has lost its conversions, which fails on these kernels.
        if converts_layouts and patterns.hide_all_marks_but(program.graph, _BREAK_RETRACING):
            program = self._selected(program, False, _GENERIC_CONVERSIONS | _GENERIC_PERMUTES)
            patterns.restore_marks(program.graph)
        return self._selected(program, converts_layouts, _GENERIC_PERMUTES)

    def finish(self, program: ExportedProgram) -> ExportedProgram:
        editor = Editor(program)
        _convert_formats_of_codes(editor)
        for permute in filter(_has_transposing_kernel, list(editor.module.graph.nodes)):
            kernel = torch.ops.cortex_m.transpose.default
            editor.replace(
                permute, Builder(editor, permute).call(kernel, source_of(permute), order_of(permute))
            )
            editor.erase(permute)
        return editor.finish_program()

    def stock_passes(self, program: ExportedProgram) -> list[Any]:
        """Its default flow takes convolutions only in programs with channels-last inputs."""
        convolves = any(name_of(node).startswith("conv") for node in program.graph.nodes)
        inputs = (value_of(x) for x in program.graph.find_nodes(op="placeholder") if is_tensor(x))
        return self._passes(converts_layouts=convolves and not any(map(strides.is_channels_last, inputs)))

    def _selected(
        self, program: ExportedProgram, converts_layouts: bool, generic: Mapping[str, Any]
    ) -> ExportedProgram:
        """Run the backend's passes, and put some kernels back as the operators that other passes know."""
        (manager,) = self._passes(converts_layouts)
        editor = Editor(manager(program).exported_program)
        patterns.check_all_got_kernels(editor.module.graph, self.processor)
        for kernel in [node for node in editor.module.graph.nodes if name_of(node) in generic]:
            editor.replace(kernel, Builder(editor, kernel).call(generic[name_of(kernel)](), *kernel.args))
            editor.erase(kernel)
        return editor.finish_program()

    def _passes(self, converts_layouts: bool) -> list[Any]:
        module = backend_module("passes.cortex_m_pass_manager")
        manager = module.CortexMPassManager
        listed = manager.explicit_layout_pass_list if converts_layouts else manager.legacy_pass_list
        # That check refuses a convolution that stays in float, which the portable kernel runs well enough.
        passes = [each for each in listed if each is not module.ValidateCortexMExplicitLayoutPass]
        config = module.CortexMTargetConfig.from_target_string(self.processor)
        return [manager(passes=passes, target_config=config)]


def needs_contiguous(program: ExportedProgram) -> bool:
    """Return False if each call can read its tensors in the format that they have."""
    return not _has_kernels(program) and not all(map(_reads_its_format, program.graph.nodes))


def _has_kernels(program: ExportedProgram) -> bool:
    return any(name_of(node).startswith(f"{NAMESPACE}::") for node in program.graph.nodes)


def _reads_its_format(node: Node) -> bool:
    if not operator_of(node):
        return True
    operands = [value_of(x) for x in node.all_input_nodes if is_tensor(x)]
    if name_of(node) in _ON_IMAGES and patterns.has_integer_kernel(node):
        results = [value_of(node)] if is_tensor(node) else []
        return all(map(backend_module("utils").is_channels_last, [operands[0], *results]))
    if all(map(strides.is_contiguous, operands)) or is_conversion(node):
        return True
    return is_pointwise(node) and all(x.is_contiguous(memory_format=torch.channels_last) for x in operands)


def _is_foreign(conversion: Node) -> bool:
    """Whether it is dynamic, or gives a layer a weight that would be turned into floats in every call."""
    if chooses_parameters(conversion):
        return True
    layers = (user for user in conversion.users if name_of(user) in patterns.LAYERS)
    return is_dequantize(conversion) and any(
        x.args[1] is conversion and not patterns.is_marked(x) for x in layers
    )


def _convert_formats_of_codes(editor: Editor) -> None:
    """Exchange a copy at the boundary with the conversion beside it, so that it copies a quarter as much."""
    for second in list(editor.module.graph.nodes):
        first = source_of(second) if is_quantize(second) or name_of(second) == "clone" else None
        if not first or len(first.users) > 1:
            continue
        if name_of(first) == "clone" if is_quantize(second) else is_dequantize(first):
            builder = Builder(editor, second)
            exchanged = builder.call(second.target, source_of(first), *second.args[1:], **second.kwargs)
            editor.replace(second, builder.call(first.target, exchanged, *first.args[1:], **first.kwargs))
            editor.erase(second)
            editor.erase(first)


def _has_transposing_kernel(node: Node) -> bool:
    if name_of(node) != "permute" or dtype_of(node) != torch.int8 or rank_of(node) > MAX_RANK:
        return False
    return strides.is_contiguous(value_of(source_of(node)))
