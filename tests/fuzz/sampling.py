"""Drawing programs from a seed, and shrinking one that shows a fault."""

import difflib
import random

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis.errors import NoSuchExample

from tests.fuzz.programs import programs

_DRAWS = 1000  # from one seed
_MOST_ALIKE = 0.4


def _first(seed, wanted, *phases):
    chosen = settings(
        max_examples=_DRAWS,
        database=None,
        deadline=None,
        phases=[Phase.generate, *phases],
        suppress_health_check=list(HealthCheck),
    )
    try:
        return find(programs(), wanted, settings=chosen, random=random.Random(seed))
    except NoSuchExample:
        return None


def sample(seed):
    """A few hundred programs. Hypothesis follows each with variations, which are not worth an export."""
    texts = []

    def note(text):
        if not any(_is_alike(text, earlier) for earlier in texts[-4:]) and text not in texts:
            texts.append(text)
        return False

    _first(seed, note)
    return texts[::-1]  # it starts with its smallest


def _is_alike(a, b):
    bodies = [text.partition("def forward")[2].splitlines() for text in (a, b)]
    return difflib.SequenceMatcher(None, *bodies).ratio() > _MOST_ALIKE


def shrunk(seed, text, is_faulty):
    """A small faulty program, starting from one of ``sample(seed)``."""
    reached = False

    def wanted(candidate):
        nonlocal reached
        reached |= candidate == text
        return reached and is_faulty(candidate)

    return _first(seed, wanted, Phase.shrink) or text
