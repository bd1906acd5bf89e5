"""``LSTM``, ``GRU`` and ``RNN``: one product for the inputs of all steps, then a loop or its unrolling.

Torch's own decomposition may call a kernel of oneDNN's, and always unrolls, which fixes the length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportslim.graph import sizes
from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes

aten = torch.ops.aten

# From a step's projected input, the projection of its hidden state, and its states, to the next states.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]

_LONGEST_UNROLLED = 32  # a delegate packs the weights again for each step that is written out


def _lstm_cell(x: Tensor, hidden: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    admit, keep, candidate, emit = (x + hidden).chunk(4, -1)
    memory = keep.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru_cell(x: Tensor, hidden: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    gates = 2 * states[0].shape[-1]
    reset, keep = (x[:, :gates] + hidden[:, :gates]).sigmoid().chunk(2, -1)
    candidate = (x[:, gates:] + reset * hidden[:, gates:]).tanh()
    return [(states[0] - candidate) * keep + candidate]


def _layer(
    cell: Cell, x: Tensor, states: list[Tensor], weights: Sequence[Tensor], has_biases: bool, as_loop: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the hidden state after each step, and the last states."""
    projected = F.linear(x, weights[0], weights[2] if has_biases else None)
    recurrent, count = [weights[1], *weights[2 + has_biases :]], len(states)

    def step(*operands: Tensor) -> list[Tensor]:
        before, (row, weight, *rest) = operands[:count], operands[count:]
        hidden, *others = cell(row, F.linear(before[0], weight, rest.pop(0) if has_biases else None), before)
        hidden = F.linear(hidden, rest[0]) if rest else hidden  # an LSTM's proj_size
        return [hidden, *others, hidden.clone()]

    if as_loop:
        *states, outputs = private.scan(step, [state.clone() for state in states], [projected], recurrent)
        return outputs, states
    rows = []
    for row in projected.unbind(0):
        *states, _ = step(*states, row, *recurrent)
        rows.append(states[0])
    return torch.stack(rows), states


def _network(
    cell: Cell,
    as_loop: bool,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    x = x.transpose(0, 1) if batch_first else x
    is_short = sizes.is_static(x.shape[0]) and x.shape[0] <= _LONGEST_UNROLLED
    if (as_loop and is_short) or (train and dropout and layers > 1):
        return NotImplemented
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    per_layer = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for is_backward in range(directions):
            index = layer * directions + is_backward
            own = weights[index * per_layer : (index + 1) * per_layer]
            states = [state[index] for state in initial]
            output, last = _layer(cell, x.flip(0) if is_backward else x, states, own, has_biases, as_loop)
            outputs.append(output.flip(0) if is_backward else output)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


_CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm_cell,
    aten.gru.input: _gru_cell,
    aten.rnn_tanh.input: lambda x, hidden, _: [(x + hidden).tanh()],
    aten.rnn_relu.input: lambda x, hidden, _: [(x + hidden).relu()],
}
RECURRENT_LAYERS = frozenset(_CELLS)
for _operator, _cell in _CELLS.items():
    legalizes(_operator)(functools.partial(_network, _cell, False))
    legalizes(_operator, kind=RuleKind.EARLY)(functools.partial(_network, _cell, True))
