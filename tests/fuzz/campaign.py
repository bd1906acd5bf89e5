"""Checking many programs, and keeping count."""

import collections
import itertools
import re

from exportslim.analysis.aliases import written_state
from tests.fuzz.on_runtime import check_on_runtime
from tests.fuzz.promises import check, prepare
from tests.fuzz.running import Case, Refused
from tests.fuzz.sampling import sample

# The features that a program's text shows.
_FEATURES = {
    "with control flow": r"def body",
    "with nn modules": r"layer\(",
    "with QDQ patterns": r"Q\.",
    "with special values": r"with_specials",
    "with a channels-last tensor": r"channels_last",
    "with arithmetic on sizes": r"size\d+ = ",
    "with an input's axis of 64 or more": r"data\(seed \+ \d+, \[[^]]*\b(6[4-9]|[7-9]\d|\d{3})\b",
}


def texts(first_seed):
    """Yield ``(seed, text)`` without end, and no text twice."""
    seen = set()
    for seed in itertools.count(first_seed):
        for text in (text for text in sample(seed) if text not in seen):
            seen.add(text)
            yield seed, text


def trials(first_seed):
    """Yield the programs that torch can export and run."""
    for _, text in texts(first_seed):
        try:
            yield prepare(text)
        except Refused:
            continue


class Campaign:
    """Checks ``optimize``, or else ``lower`` on the runtime. A ``follow_up`` replaces each program's own."""

    def __init__(self, on_runtime=False, follow_up=None, cpu=None):
        self._on_runtime, self._follow_up, self._cpu = on_runtime, follow_up, cpu
        self.kinds = collections.Counter()

    def check(self, text):
        """Raise at a fault, or return the program's facts. If it was tested, they include ``passed``."""
        try:
            facts = self._check_lower(text) if self._on_runtime else self._check_optimize(text)
        except Refused:
            facts = {"refused by torch"}
        if "passed" in facts:
            facts |= {feature for feature, pattern in _FEATURES.items() if re.search(pattern, text)}
        self.kinds.update(facts)
        return facts

    def _check_optimize(self, text):
        trial = prepare(text)
        case = trial.case
        case.follow_up = self._follow_up or case.follow_up
        outcome = check(trial)
        facts = {
            "passed": True,
            "rewritten": outcome.passes,
            "with dynamic shapes": case.is_dynamic,
            "with written buffers": written_state(trial.program),
            "with a result whose strides are as recorded, not as it ran": outcome.is_format_as_recorded,
            f"dialect {case.dialect}": True,
            f"target {case.target}": True,
            f"follow-up {case.follow_up}": outcome.followed_up,
        }
        return {fact for fact, holds in facts.items() if holds} | {
            f"rewritten by {x}" for x in outcome.passes
        }

    def _check_lower(self, text):
        facts = check_on_runtime(case := Case(text), self._cpu)
        return facts | {"with dynamic shapes"} if "passed" in facts and case.is_dynamic else facts
