"""One mixture of experts, in the ways that models write it."""

import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    """Each token goes to two gated feed-forward layers. ``form`` is one of the functions below."""

    def __init__(self, form, experts=4, width=128, hidden=128, dtype=torch.float32):
        super().__init__()
        self.form, self.router = form, nn.Linear(width, experts)
        self.up = nn.Parameter((torch.randn(experts, 2 * hidden, width) / width**0.5).to(dtype))
        self.down = nn.Parameter((torch.randn(experts, width, hidden) / hidden**0.5).to(dtype))
        self.eval().requires_grad_(False)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        return self.form(self, x, shares, chosen)


def _gated(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _expert(m, number, x):
    return F.linear(_gated(F.linear(x, m.up[number].float())), m.down[number].float())


def grouped(m, x, shares, chosen):
    in_order, order = chosen.flatten().sort()
    ends = torch.histc(in_order.float(), len(m.up), 0, len(m.up) - 1).cumsum(0, dtype=torch.int32)
    hidden = _gated(F.grouped_mm(x[order // 2], m.up.float().mT, offs=ends))
    rows = F.grouped_mm(hidden, m.down.float().mT, offs=ends)
    return (
        torch.empty_like(rows).index_copy_(0, order, rows).view(-1, 2, x.shape[1]) * shares[..., None]
    ).sum(1)


def gathered_by_einsum(m, x, shares, chosen):
    gate, up = (torch.einsum("td,tkfd->tkf", x, half) for half in m.up[chosen].float().chunk(2, -2))
    return torch.einsum("tkf,tkdf->td", F.silu(gate) * up * shares[..., None], m.down[chosen].float())


def gathered_by_bmm(m, x, shares, chosen):
    flat = chosen.flatten()
    hidden = _gated(torch.bmm(m.up.float()[flat], x.repeat_interleave(2, 0)[..., None])[..., 0])
    rows = hidden[:, None] @ m.down.index_select(0, flat).float().mT
    return (rows.view(-1, 2, x.shape[1]) * shares[..., None]).sum(1)


def looped_by_one_hot(m, x, shares, chosen):
    out, masks = torch.zeros_like(x), F.one_hot(chosen, len(m.up)).permute(2, 1, 0)
    for number in range(len(m.up)):
        slots, tokens = torch.where(masks[number])
        rows = _expert(m, number, x[None, tokens].reshape(-1, x.shape[1])) * shares[tokens, slots, None]
        out.index_add_(0, tokens, rows.to(x.dtype))
    return out


def looped_by_assignment(m, x, shares, chosen):
    out = x.clone()
    for number in range(len(m.up)):
        tokens, slots = torch.where(chosen == number)
        out[tokens] += shares[tokens, slots, None] * _expert(m, number, x[tokens])
    return out


def looped_by_nonzero(m, x, shares, chosen):
    out, gates = x * 0.5, x.new_zeros(x.shape[0], len(m.up)).scatter(1, chosen, shares)
    for number in reversed(range(1, len(m.up))):  # The first expert does nothing.
        tokens = (chosen == number).any(-1).nonzero()[:, 0]
        out = out.index_add(0, tokens, _expert(m, number, x[tokens]) * gates[tokens, number, None])
    return out


def looped_by_masks(m, x, shares, chosen):
    flat, repeated = chosen.flatten(), x.repeat_interleave(2, 0)
    rows = torch.empty_like(repeated)
    for number in range(len(m.up)):
        mask = flat == number
        rows[mask] = _expert(m, number, repeated[mask])
    return (rows.view(-1, 2, x.shape[1]) * shares[..., None]).sum(1)


def the_first_two(m, x, shares, chosen):
    """No mixture, but the work that one must do: two experts, with nothing to route."""
    return _expert(m, 0, x) * shares[:, :1] + _expert(m, 1, x) * shares[:, 1:]
