"""ExecuTorch's own flow from a float program to a file for Cortex-M, with no pass of exportslim's in it."""

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def stock_file(program: ExportedProgram, converts_layouts: bool) -> bytes:
    """Unless it converts layouts, the flow has integer convolutions only for channels-last inputs."""
    inputs, _ = program.example_inputs
    quantizer = CortexMQuantizer(use_explicit_layout=converts_layouts)
    observed = prepare_pt2e(program.module(check_guards=False), quantizer)
    observed(*inputs)
    edge = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(observed), inputs),
        transform_passes=CortexMPassManager(use_explicit_layout=converts_layouts),
        compile_config=cortex_m_edge_compile_config(),
    )
    return edge.to_executorch().buffer
