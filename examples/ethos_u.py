"""From a float model to a ``.pte`` for Ethos-U: optimize, quantize, lower.

pip install 'exportslim[ethos-u]'
python examples/ethos_u.py [detector.pte]
"""

import sys

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import exportslim

TARGET = "ethos-u85-256"


class Stem(nn.Module):
    """The start of a detector: each 2 by 2 block of pixels becomes channels."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(12, 16, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        blocks = [image[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
        return self.convolution(torch.cat(blocks, dim=1)).relu()


def main(path: str = "detector.pte") -> None:
    torch.manual_seed(0)
    images = torch.rand(8, 1, 3, 64, 64)  # use real ones: they set the ranges of the integers
    example = (images[0],)

    # Optimize while the weights are floats, so that movement can be folded into them.
    program = torch.export.export(Stem().eval(), example)
    slim = exportslim.optimize(program, TARGET).program

    quantizer = EthosUQuantizer(EthosUCompileSpec(TARGET))
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(slim.module(check_guards=False), quantizer)
    for image in images:
        observed(image)
    quantized = torch.export.export(convert_pt2e(observed), example)

    lowered = exportslim.lower(quantized, TARGET)
    lowered.save(path)
    facts = lowered.report.lowering
    print(f"Wrote {path}. Partitions on the NPU: {facts.partitions}")
    print(f"Vela estimates {facts.npu_cycles:,} cycles and {facts.npu_sram_bytes:,} bytes of SRAM")


if __name__ == "__main__":
    main(*sys.argv[1:])
