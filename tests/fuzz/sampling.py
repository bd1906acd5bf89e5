"""Drawing programs from a seed, and shrinking one that shows a fault."""

import random

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis.errors import NoSuchExample

from tests.fuzz.programs import programs

# From one seed. After ten, Hypothesis mostly varies what it has drawn, and each variation costs an export.
_DRAWS = 10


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
    """A few programs. The first that Hypothesis draws is always its simplest, and is left out."""
    texts = []
    _first(seed, texts.append)
    return list(dict.fromkeys(texts))[1:]


def shrunk(seed, text, is_faulty):
    """A small faulty program, starting from one of ``sample(seed)``."""
    reached = False

    def wanted(candidate):
        nonlocal reached
        reached |= candidate == text
        return reached and is_faulty(candidate)

    return _first(seed, wanted, Phase.shrink) or text
