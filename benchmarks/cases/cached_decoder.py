"""One step of a language model: grouped-query attention over a key-value cache held in buffers."""

import torch
from torch import Tensor, nn

_HEADS, _GROUPS, _HEAD_SIZE, _POSITIONS, _HIDDEN, _LAYERS = 9, 3, 64, 1024, 1536, 4
_WIDTH = _HEADS * _HEAD_SIZE


class Cache(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("past", torch.zeros(1, _GROUPS, _POSITIONS, _HEAD_SIZE))

    def forward(self, new: Tensor, position: Tensor) -> Tensor:
        self.past.index_copy_(2, position, new)
        return self.past.repeat_interleave(_HEADS // _GROUPS, dim=1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(_WIDTH, (_HEADS + 2 * _GROUPS) * _HEAD_SIZE)
        self.keys, self.values = Cache(), Cache()
        self.project = nn.Linear(_WIDTH, _WIDTH)
        self.norm = nn.RMSNorm(_WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, _HIDDEN), nn.Linear(_HIDDEN, _WIDTH)

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
        query, key, value = heads.split([_HEADS, _GROUPS, _GROUPS], dim=1)
        written = torch.arange(_POSITIONS) <= position.unsqueeze(1)
        attended = nn.functional.scaled_dot_product_attention(
            query, self.keys(key, position), self.values(value, position), attn_mask=written
        )
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.silu(self.up(self.norm(x))))


class CachedDecoder(nn.Module):
    WIDTH = _WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(_LAYERS))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, position)
        return x
