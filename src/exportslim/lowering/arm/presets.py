"""The partitioner of each Arm preset, and the programs that it cannot take."""

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.errors import InputError
from exportslim.graph.nodes import tensors_of
from exportslim.lowering.extras import require_extra
from exportslim.lowering.facts import is_quantized, nodes_at_any_depth
from exportslim.lowering.runtime import get_runtime


def arm_partitioner(preset: str, program: ExportedProgram) -> Partitioner:
    require_extra("ethos-u")
    get_runtime()  # before Arm's modules, which load the quantized kernels
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    is_float = not is_quantized(program) and any(map(_holds_floats, nodes_at_any_depth(program.graph_module)))
    if preset == "tosa":
        return TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP" if is_float else "TOSA-1.0+INT"))
    if is_float:
        raise InputError(
            f"{preset} runs only integers, and this program is not quantized. Call optimize(program, "
            f'"{preset}"), quantize the result with EthosUQuantizer, prepare_pt2e and convert_pt2e, '
            "export it again, and lower that."
        )
    return EthosUPartitioner(EthosUCompileSpec(preset))


def _holds_floats(node: Node) -> bool:
    return any(map(torch.is_floating_point, tensors_of(node)))
