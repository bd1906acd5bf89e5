"""Choosing the tiles of attention: boxes of the scores' rows, each with its own span of keys.

There are three reasons to split:

- Queries that are near each other see fewer keys than all of them do.
- One head's filled rows of a cache are one block of memory, which a delegate can read where it lies.
- Long attention's scores need never be whole in memory.
"""

import itertools
import math
from dataclasses import dataclass

from exportslim.analysis.attention import Attention
from exportslim.graph import sizes
from exportslim.graph.nodes import dtype_of
from exportslim.graph.sizes import Size
from exportslim.graph.spans import Box, Span
from exportslim.lowering.attention.bounds import FEWEST_KEYS, Bounds
from exportslim.lowering.attention.operands import (
    Origin,
    before_transpose,
    bias_of,
    lies_in_state,
    masking_steps,
    origin_of,
)
from exportslim.lowering.sizes.bounds import planned_size

_LARGEST_WHOLE = 4 << 20  # bytes of scores
_TILE_BYTES = 2 << 20  # about a core's cache
_USUAL_TILES = 12  # each adds nodes, and so time to lower and to load
_LARGEST_TILE = 16 << 20
_FEWEST_ROWS = 128  # a delegate packs the keys again for each tile
_SMALLEST_HEAD = 16 << 10  # bytes of a cache, to be worth calls of its own
_MOST_HEADS = 64


@dataclass(frozen=True)
class Tiling:
    """How one attention is split.

    Attributes:
        splits: For each factor, its spans. Every combination of them is a tile.
        keys: The keys that each span of the last factor sees, by its start.
    """

    splits: list[list[Span]]
    keys: dict[int, Span]

    @property
    def count(self) -> int:
        return math.prod(map(len, self.splits))

    def keys_of(self, tile: Box) -> Span:
        return self.keys[tile[-1].start if tile else 0]


def tiling_of(attention: Attention, bounds: Bounds, by_head: bool) -> Tiling:
    factors, keys = attention.factors, _Keys(attention, bounds)
    counts = [1] * len(factors)
    has_rows = len(factors) > attention.stacked
    if has_rows and sizes.is_static(rows := factors[-1]) and rows >= 2 * _FEWEST_ROWS:
        count = rows // (_FEWEST_ROWS if rows <= 8 * _FEWEST_ROWS else 2 * _FEWEST_ROWS)
        first, *_, last = _split(rows, count)
        counts[-1] = count if keys.seen_by(first).key != keys.seen_by(last).key else 1
    by_rows = counts[-1:] > [1]
    seen = keys.seen_by(_split(factors[-1], counts[-1])[0] if by_rows else None)
    if (
        by_head
        and not sizes.is_static(seen.count)
        and not seen.covers(attention.length)
        and _is_split_by_head(attention, bounds)
    ):
        counts[: attention.stacked] = factors[: attention.stacked]
    splits = list(map(_split, factors, _within_memory(attention, counts)))
    last_spans = splits[-1] if splits else [Span(0, 1)]
    return Tiling(splits, {span.start: keys.seen_by(span) if by_rows else seen for span in last_spans})


class _Keys:
    def __init__(self, attention: Attention, bounds: Bounds):
        self._attention, self._bounds, editor = attention, bounds, bounds.builder.editor
        is_static = sizes.is_static(attention.length)
        self._steps = masking_steps(attention) if is_static else "its length is dynamic already"
        self._origin = origin_of(editor, attention.values)
        self._is_long = sizes.at_most(FEWEST_KEYS, attention.length)
        if isinstance(self._steps, str) and self._origin is Origin.STATE and self._is_long:
            editor.journal.skipped(attention.softmax, f"attention reads all of its cache: {self._steps}")

    def seen_by(self, rows: Span | None) -> Span:
        """Return the keys of a span of the last factor, or of all the rows."""
        attention = self._attention
        if isinstance(self._steps, str) or not self._is_long:
            return Span(0, attention.length)
        box = {len(attention.factors) - 1: rows} if rows else {}
        bias = bias_of(self._bounds.builder, attention, self._steps, box)
        # Keys that are computed in the delegate would have to leave it, to be sliced at run time.
        return self._bounds.of_keys(bias, self._origin is not Origin.COMPUTED, self._origin is Origin.STATE)


def _is_split_by_head(attention: Attention, bounds: Bounds) -> bool:
    heads, values, builder = attention.factors[: attention.stacked], attention.values, bounds.builder
    if not sizes.is_static(*heads, *values.shape) or math.prod(heads) > _MOST_HEADS:
        return False
    caches = [before_transpose(builder, x) for x in (attention.keys, values)]
    is_large = math.prod(values.shape[-2:]) * dtype_of(values.node).itemsize >= _SMALLEST_HEAD
    return is_large and any(not x.is_transposed and lies_in_state(builder.editor, x.node) for x in caches)


def _within_memory(attention: Attention, counts: list[int]) -> list[int]:
    """Split heads first, which repeats no work."""
    largest = [planned_size(size) or sizes.hint(size) for size in (*attention.factors, attention.length)]
    scores, counts = math.prod(largest) * dtype_of(attention.softmax).itemsize, list(counts)
    wanted = max(min(scores / _TILE_BYTES, _USUAL_TILES), scores / _LARGEST_TILE)
    for axis, size in enumerate(attention.factors):
        if scores > _LARGEST_WHOLE and sizes.is_static(size):
            most = size if axis < attention.stacked else math.prod(largest[axis:-1]) // _FEWEST_ROWS
            # A call with few queries would pay for the tiles that the longest one needs.
            is_free = axis < attention.stacked or sizes.is_static(*attention.factors[axis:])
            needed = math.ceil(
                (wanted if is_free else scores / _LARGEST_TILE) * counts[axis] / math.prod(counts)
            )
            counts[axis] = max(counts[axis], min(needed, most, size))
    return counts


def _split(size: Size, count: int) -> list[Span]:
    edges = [0, *(size * index // count for index in range(1, count)), size]
    return [Span(start, stop - start) for start, stop in itertools.pairwise(edges)]
