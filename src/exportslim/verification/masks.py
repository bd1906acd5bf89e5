"""Calls with other masks than the example's, since a file may skip the positions that a mask hides."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.analysis.aliases import written_state
from exportslim.graph.nodes import arguments, name_of, operator_of, placeholders
from exportslim.ops.families import ATTENTION
from exportslim.ops.work import Kind, work_of
from exportslim.verification.calls import Call

_SHORTEST_MASK = 4


def calls_with_other_masks(program: ExportedProgram, example: Call) -> list[Call]:
    """Return the example with other patterns in its masks, and with smaller values in its lengths."""
    inputs = (x for x in placeholders(program.graph) if x.name in example.arguments and _reaches_a_mask(x))
    tensors = {x.name: value for x in inputs if isinstance(value := example.arguments[x.name], torch.Tensor)}
    changes: dict[str, dict[str, torch.Tensor]] = {}
    for name, value in tensors.items():
        if value.dim() and value.shape[-1] >= _SHORTEST_MASK and ((value == 0) | (value == 1)).all():
            variants = _patterns(value)
        elif value.dim() <= 1 and value.dtype in (torch.int32, torch.int64) and not written_state(program):
            variants = iter([("shorter lengths", (value + 2) // 3), ("lengths of zero", value * 0)])
        else:
            continue
        for words, variant in variants:
            changes.setdefault(words, {})[name] = variant
    return [Call(example.arguments | each, words, optional=True) for words, each in changes.items()]


def _patterns(mask: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    length = mask.shape[-1]
    at, rows = torch.arange(length), torch.arange(mask.numel() // length).view(*mask.shape[:-1], 1)
    count = (length // 3 - rows).clamp(min=1)
    for words, real in {
        "a mask that pads on the right": at < count,
        "a mask that pads on the left": at >= length - count,
        "a mask with holes": (at + rows) % 3 == 1,
        "a mask with an empty row": (at < count) & (rows > 0),
    }.items():
        yield words, torch.empty_like(mask).copy_(real)


def _reaches_a_mask(start: Node) -> bool:
    """Return whether an input's values reach a softmax or the mask of attention, by way of no layer."""
    seen, waiting = {start}, [start]
    while waiting:
        for user in (x := waiting.pop()).users:
            name, work = name_of(user), work_of(user) if operator_of(user) else None
            if name in ("softmax", "_softmax") or (name == ATTENTION and arguments(user)["attn_mask"] is x):
                return True
            is_layer = name in ("embedding", "sym_size") or (work and work.kind is Kind.CONTRACTION)
            if not is_layer and user not in seen:
                seen.add(user)
                waiting.append(user)
    return False
