"""A model's weights in float32, in which it is traced, and in 16 bits again for the file.

A converted weight is mapped from a temporary file, so the wider copy takes no memory.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import placeholders
from exportslim.spooling import WORTH_A_FILE, spooled
from exportslim.verification.execution import Programs


def float_copy(model: Any) -> Any:
    """Return a copy on the CPU. It shares the weights that are float32 already, which nothing writes."""
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("The model has weights on the meta device. Load all of it, or pass its folder.")
    own = torch.nn.Module.to(copy.deepcopy(model, _widened(model)), "cpu", torch.float32).eval()
    if "flash" in str(own.config._attn_implementation):  # noqa: SLF001
        own.set_attn_implementation("eager")
    return own


def reloaded_in_float32(model: Any) -> Any:
    """Return the model as transformers loads it in float32. A cast would leave its tables rounded."""
    widened = _widened(model)
    state = {name: widened.get(id(x), x) for name, x in model.state_dict(keep_vars=True).items()}
    own = type(model).from_pretrained(None, config=model.config, state_dict=state, dtype=torch.float32)
    if model.can_generate():
        own.generation_config = model.generation_config
    return own


def _widened(model: torch.nn.Module) -> dict[int, Any]:
    return {
        id(weight): torch.nn.Parameter(_converted(weight.detach(), torch.float32), requires_grad=False)
        for weight in model.parameters()
        if weight.is_floating_point()
    }


def _converted(weight: Tensor, dtype: torch.dtype) -> Tensor:
    result = weight.to("cpu", dtype)
    return spooled(result) if result is not weight and result.nbytes >= WORTH_A_FILE else result


def with_weights_in(programs: Programs, dtype: torch.dtype | None) -> Programs:
    """Return the programs with each matrix stored in a 16-bit dtype, where that loses nothing."""
    if dtype not in (torch.float16, torch.bfloat16):
        return programs
    narrowed: dict[int, Tensor] = {}  # Tied weights stay one tensor, also across methods.
    return {name: _narrowed(program, dtype, narrowed) for name, program in programs.items()}


def _narrowed(program: ExportedProgram, dtype: torch.dtype, narrowed: dict[int, Tensor]) -> ExportedProgram:
    editor = Editor(program)
    graph_order = {node: index for index, node in enumerate(editor.module.graph.nodes)}
    for node in placeholders(editor.module.graph):
        weight = editor.constant(node)
        if weight is None or weight.dtype != torch.float32 or weight.dim() < 2 or not node.users:
            continue
        if not isinstance(program.state_dict.get(editor.state_name(node) or ""), torch.nn.Parameter):
            continue
        if (key := id(program.state_dict[editor.state_name(node) or ""])) not in narrowed:
            narrowed[key] = _converted(weight, dtype)
        narrow = narrowed[key]
        if torch.equal(narrow.float(), weight):
            build = Builder(editor, min(node.users, key=graph_order.__getitem__))
            editor.replace(node, build.cast(build.constant(narrow), torch.float32))
            editor.erase(node)
    return editor.finish_program()
