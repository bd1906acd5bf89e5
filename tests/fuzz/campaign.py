"""Checking many programs, and keeping count."""

import collections
import itertools

from tests.fuzz.promises import Refused, check, prepare
from tests.fuzz.sampling import sample


class Campaign:
    def __init__(self, first_seed, follow_up=None):
        """A ``follow_up`` takes the place of each program's own."""
        self.first_seed, self.follow_up = first_seed, follow_up
        self.kinds, self.passes = collections.Counter(), collections.Counter()

    def trials(self):
        """``(seed, text, trial)`` without end, and none twice."""
        seen = set()
        for seed in itertools.count(self.first_seed):
            for text in (text for text in sample(seed) if text not in seen):
                seen.add(text)
                text += f"\nfollow_up = {self.follow_up!r}\n" if self.follow_up else ""
                try:
                    trial = prepare(text)
                except Refused:
                    self.kinds["refused by torch, and not counted"] += 1
                else:
                    yield seed, text, trial

    def check(self, trial):
        outcome, case = check(trial), trial.case
        facts = {
            "checked": True,
            "rewritten": outcome.passes,
            "with dynamic shapes": case.is_dynamic,
            "with control flow": list(trial.program.graph_module.children()),
            "with a result that lies as recorded, not as it ran": outcome.is_format_as_recorded,
            f"dialect {case.dialect}": True,
            f"target {case.target}": True,
            f"follow-up {case.follow_up}": outcome.followed_up,
        }
        self.kinds.update(fact for fact, holds in facts.items() if holds)
        self.passes.update(outcome.passes)
