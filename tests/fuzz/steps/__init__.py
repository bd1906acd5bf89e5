"""A step writes a few lines of a program. Each file holds the steps of one topic."""

import contextlib

from tests.fuzz.writer import Misfit

STEPS = []
SEQUELS = []  # what the global passes move, and so should meet every other step


def step(weight, is_sequel=False):
    def register(function):
        STEPS.extend([function] * weight)
        SEQUELS.extend([function] * is_sequel)
        return function

    return register


def take_steps(w, count, among=STEPS):
    for _ in range(count):
        with contextlib.suppress(Misfit):
            w.pick(among)(w)
            if w.chance(3):
                w.pick(SEQUELS)(w)
