"""A step writes a few lines of a program. Each file holds the steps of one topic."""

import contextlib

from tests.fuzz.writer import Misfit

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def take_steps(w, count):
    for _ in range(count):
        with contextlib.suppress(Misfit):
            w.pick(STEPS)(w)
