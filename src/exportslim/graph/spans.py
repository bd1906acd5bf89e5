"""Parts of a tensor: strided ranges of one axis, and boxes of one range an axis."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from exportslim.graph import sizes
from exportslim.graph.sizes import Shape, Size


@dataclass(frozen=True, eq=False)
class Span:
    """The positions ``start + step * i`` for ``i`` below ``count``.

    The step is symbolic only for one column of flattened rows of dynamic length.
    """

    start: Size
    count: Size
    step: Size = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", sizes.simplified(self.start))
        object.__setattr__(self, "count", sizes.simplified(self.count))
        object.__setattr__(self, "step", 1 if sizes.is_one(self.count) else sizes.simplified(self.step))

    @property
    def last(self) -> Size:
        return sizes.simplified(self.start + (self.count - 1) * self.step)

    @property
    def key(self) -> Hashable:
        return sizes.key(self.start), sizes.key(self.count), sizes.key(self.step)

    @property
    def is_linear(self) -> bool:
        """Whether the count is exact. One that rounds a symbolic size torch could not match with its own."""
        return sizes.is_one(self.step) or sizes.is_static(self.count, self.step)

    def is_column_of(self, extent: Size) -> bool:
        """Whether it takes one position from each of the rows that the axis was flattened from."""
        return sizes.same(self.count * self.step, extent)

    def covers(self, extent: Size) -> bool:
        return sizes.same(self.count, extent)

    def then(self, inner: "Span") -> "Span":
        """Return the span that slicing by this one and then by ``inner`` keeps."""
        return Span(self.start + inner.start * self.step, inner.count, self.step * inner.step)

    def within(self, outer: "Span | Grid") -> "Span | None":
        """Return where this span lies in ``outer``, if it provably does. It is the inverse of ``then``."""
        if isinstance(outer, Grid):
            return None
        if self.key == outer.key:
            return Span(0, self.count)
        if not (sizes.at_most(outer.start, self.start) and sizes.at_most(self.last, outer.last)):
            return None
        start = sizes.quotient(self.start - outer.start, outer.step)
        step = 1 if sizes.is_one(self.count) else sizes.quotient(self.step, outer.step)
        return None if start is None or step is None else Span(start, self.count, step)

    def hull(self, other: "Span | Grid", extent: Size) -> "Span":
        """Return a small span that holds both."""
        if isinstance(other, Grid):
            return Span(0, extent)
        if other.within(self):
            return self
        if self.within(other):
            return other
        if not sizes.is_static(self.last, self.start, other.last, other.start):
            return Span(0, extent)
        start, last = min(self.start, other.start), max(self.last, other.last)
        steps = [span.step for span in (self, other) if span.count > 1]
        step = math.gcd(self.start - other.start, *steps) if steps else 1
        return Span(start, (last - start) // step + 1, step)


Box: TypeAlias = tuple[Span, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """The positions of a merged axis that a box of its factors takes, where no one span can name them.

    Tokens 2 to 4 of each of 3 sequences, among 72 rows, are ``[0:3, 2:5]`` of the factors ``(3, 24)``.
    """

    factors: tuple[Size, ...]
    box: Box

    @property
    def count(self) -> Size:
        return sizes.product(shape_of_box(self.box))

    @property
    def key(self) -> Hashable:
        return tuple(map(sizes.key, self.factors)), box_key(self.box)

    def covers(self, extent: Size) -> bool:
        return sizes.same(self.count, extent)

    def within(self, outer: "Span | Grid") -> "Grid | None":
        """Return where this grid lies in ``outer``, if it provably does."""
        if not isinstance(outer, Grid) or not sizes.same_shape(self.factors, outer.factors):
            return None
        spans = [
            span if around.covers(factor) else span.within(around)
            for span, around, factor in zip(self.box, outer.box, self.factors, strict=True)
        ]
        inside = tuple(filter(None, spans))
        return Grid(tuple(shape_of_box(outer.box)), inside) if len(inside) == len(spans) else None

    def hull(self, other: "Span | Grid", extent: Size) -> "Span | Grid":
        """Return a small part of the axis that holds both."""
        if not isinstance(other, Grid) or not sizes.same_shape(self.factors, other.factors):
            return Span(0, extent)
        return Grid(self.factors, tuple(map(Span.hull, self.box, other.box, self.factors)))

    def unmerged(self, shape: Shape, dim: int) -> tuple[list[Size], Box]:
        """Return the shape with this axis split into its factors, and the box of that shape."""
        before, after = shape[:dim], shape[dim + 1 :]
        return [*before, *self.factors, *after], (*whole(before), *self.box, *whole(after))


# A box in which a merged axis may be cut by its factors.
Region: TypeAlias = tuple[Span | Grid, ...]


def whole(shape: Shape) -> Box:
    return tuple(Span(0, extent) for extent in shape)


def is_whole(box: Region, shape: Shape) -> bool:
    return all(span.covers(extent) for span, extent in zip(box, shape, strict=True))


def is_static(box: Region) -> bool:
    return all(
        is_static(part.box) if isinstance(part, Grid) else sizes.is_static(part.start, part.count, part.step)
        for part in box
    )


def shape_of_box(box: Region) -> list[Size]:
    return [span.count for span in box]


def volume(box: Region) -> int:
    return sizes.hinted_numel(shape_of_box(box))


def box_key(box: Region) -> Hashable:
    return tuple(span.key for span in box)


def box_within(box: Region, outer: Region, shape: Shape) -> Region | None:
    """Return where one box of a tensor lies in another, if it provably does."""
    spans = [
        span if around.covers(extent) else span.within(around)
        for span, around, extent in zip(box, outer, shape, strict=True)
    ]
    found = tuple(span for span in spans if span)
    return found if len(found) == len(spans) else None


def box_hull(a: Region, b: Region, shape: Shape) -> Region:
    return tuple(x.hull(y, extent) for x, y, extent in zip(a, b, shape, strict=True))


def cutting_order(box: Region, shape: Shape) -> Sequence[int]:
    """Return the axes that a box cuts. The deepest cut comes first, so that later ones copy least."""
    cut = [dim for dim, span in enumerate(box) if not span.covers(shape[dim])]
    return sorted(cut, key=lambda dim: sizes.hint(box[dim].count) / max(sizes.hint(shape[dim]), 1))
