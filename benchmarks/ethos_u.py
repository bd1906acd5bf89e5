"""Arm's own flow from a float program to Vela's estimate, with nothing of exportslim's in it."""

from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from exportslim.lowering.arm.vela import Estimate, output_logged, read_estimate
from exportslim.lowering.facts import delegates_of


def quantize(program: ExportedProgram, target: str) -> ExportedProgram:
    inputs, _ = program.example_inputs
    quantizer = EthosUQuantizer(EthosUCompileSpec(target))
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(program.module(check_guards=False), quantizer)
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


def stock_estimate(quantized: ExportedProgram, target: str, folder: Path) -> Estimate | None:
    """None unless the program is one partition. Vela's input and output stay in ``folder``."""
    spec = EthosUCompileSpec(target).dump_intermediate_artifacts_to(str(folder))
    config = EdgeCompileConfig(_check_ir_validity=False)
    with output_logged():
        edge = to_edge_transform_and_lower(quantized, partitioner=[EthosUPartitioner(spec)], compile_config=config)
    return read_estimate(folder) if len(delegates_of(edge)) == 1 else None
