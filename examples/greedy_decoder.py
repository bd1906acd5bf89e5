"""A greedy decoder whose whole loop is one ``.pte``: a prompt token goes in, and a sentence comes out.

python examples/greedy_decoder.py [decoder.pte]
"""

import sys

import torch
from executorch.runtime import Runtime
from torch import Tensor, nn

import exportslim

VOCABULARY, WIDTH, MOST_TOKENS = 32, 128, 24
END = 0


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.recur = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, first: Tensor) -> tuple[Tensor, Tensor]:
        def goes_on(length: Tensor, token: Tensor, state: Tensor, text: Tensor) -> Tensor:
            return (length < MOST_TOKENS) & (token[0] != END)

        def step(length: Tensor, token: Tensor, state: Tensor, text: Tensor) -> tuple[Tensor, ...]:
            state = torch.tanh(self.embed(token) + self.recur(state))
            token = self.head(state).argmax(dim=-1)
            # A carry keeps its shape, so the text is a full-length tensor that fills up.
            return length + 1, token, state, torch.where(torch.arange(MOST_TOKENS) == length, token, text)

        start = first.new_zeros(()), first.clone(), torch.zeros(1, WIDTH), first.new_zeros(MOST_TOKENS)
        length, _, _, text = torch.while_loop(goes_on, step, start)
        return length, text


def main(path: str = "decoder.pte") -> None:
    torch.manual_seed(0)
    program = torch.export.export(Decoder().eval().requires_grad_(False), (torch.tensor([1]),))
    lowered = exportslim.lower(program, target="xnnpack")
    lowered.save(path)

    prompts = [(torch.tensor([first]),) for first in (END, 1, 2, 3)]
    print(exportslim.verify(program, lowered, prompts))
    decode = Runtime.get().load_program(path).load_method("forward")
    for prompt in prompts:
        length, text = decode.execute(prompt)
        print(f"{prompt[0].item()} -> {text[:length].tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
