"""Arm's own flow from a float program to Vela's estimate, with no pass of exportslim's in it."""

from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from exportslim.backends.arm.vela import Estimate, output_logged, read_estimate
from exportslim.graph.editor import Editor
from exportslim.lowering.diagnostics.facts import delegates_of


def quantize(program: ExportedProgram, target: str) -> ExportedProgram:
    inputs, _ = program.example_inputs
    quantizer = EthosUQuantizer(EthosUCompileSpec(target))
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(program.module(check_guards=False), quantizer)
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


def stock_estimate(quantized: ExportedProgram, target: str, folder: Path) -> tuple[Estimate | None, int]:
    """With the number of partitions. Vela's input and output stay in ``folder``, for the last of them."""
    spec = EthosUCompileSpec(target).dump_intermediate_artifacts_to(str(folder))
    copy = Editor(quantized).finish_program()  # which ExecuTorch edits
    config = EdgeCompileConfig(_check_ir_validity=False)
    with output_logged():
        edge = to_edge_transform_and_lower(copy, partitioner=[EthosUPartitioner(spec)], compile_config=config)
    return read_estimate(folder), len(delegates_of({"forward": edge.exported_program()}))
