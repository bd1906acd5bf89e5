import itertools

from exportslim.graph.spans import Span, box_within, cutting_order

EXTENT = 7
RANGES = {range(EXTENT)[start:stop:step] for start in range(7) for stop in range(8) for step in (1, 2, 3, 4)}
SPANS = [Span(r.start, len(r), r.step) for r in RANGES if r]


def positions(span):
    return [span.start + span.step * index for index in range(span.count)]


def test_within_finds_exactly_the_spans_that_lie_in_another():
    for inner, outer in itertools.product(SPANS, repeat=2):
        place = inner.within(outer)
        assert (place is not None) == (set(positions(inner)) <= set(positions(outer)))
        assert place is None or positions(outer.then(place)) == positions(inner)


def test_a_hull_holds_both_spans_and_ends_where_they_do():
    for a, b in itertools.product(SPANS, repeat=2):
        hull, both = positions(a.hull(b, EXTENT)), positions(a) + positions(b)
        assert set(both) <= set(hull) and (hull[0], hull[-1]) == (min(both), max(both))


def test_a_box_lies_in_another_only_if_every_span_does():
    outer = (Span(2, 4), Span(0, 5))
    assert [span.key for span in box_within((Span(3, 2), Span(1, 1)), outer, [8, 5])] == [
        (1, 2, 1),
        (1, 1, 1),
    ]
    assert box_within((Span(1, 2), Span(1, 1)), outer, [8, 5]) is None


def test_the_deepest_cut_comes_first():
    assert cutting_order((Span(0, 4), Span(0, 8), Span(0, 1)), [8, 8, 8]) == [2, 0]
