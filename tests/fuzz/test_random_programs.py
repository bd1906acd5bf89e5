"""A quick share of the long runs, from fixed seeds."""

import itertools
import os
import pkgutil

import pytest
import torch

import exportslim
from tests.fuzz.campaign import Campaign, texts, trials
from tests.fuzz.child import ChildFailed, run_in_child
from tests.fuzz.on_runtime import check_on_runtime
from tests.fuzz.plants import PLANTS, RUNTIME_PLANTS, fault_with, planted, shown_by
from tests.fuzz.running import Case, same_values
from tests.fuzz.sampling import sample, shrunk
from tests.fuzz.vocabulary import Precision
from tests.kit import needs_executorch


def run(campaign, seed, count):
    for _, text in itertools.islice(texts(seed), count):
        print(text)  # shown if the check fails
        campaign.check(text)
    return campaign


@pytest.mark.parametrize("seed", [0, 100])
def test_random_programs_keep_every_promise(seed):
    campaign = run(Campaign(), seed, 20)
    assert campaign.kinds["rewritten"] > 10
    assert sum(kind.startswith("rewritten by") for kind in campaign.kinds) >= 6


def test_a_seed_always_gives_the_same_programs():
    assert sample(1) == sample(1) != sample(2)


def test_a_program_shrinks():
    text = max(sample(1), key=len)
    assert len(shrunk(1, text, lambda _: True)) < len(text) / 2


@pytest.mark.parametrize(
    "name", [*PLANTS, *(pytest.param(x, marks=needs_executorch) for x in RUNTIME_PLANTS)]
)
def test_a_plant_names_a_function_that_exists_and_puts_it_back(name):
    path = f"exportslim.{(PLANTS | RUNTIME_PLANTS)[name][0]}"
    real = pkgutil.resolve_name(path)
    with planted(name):
        assert pkgutil.resolve_name(path) is not real
    assert pkgutil.resolve_name(path) is real


@pytest.mark.parametrize("name", ["repair: results may alias", "repair: stale strides stay"])
def test_random_programs_show_a_planted_bug(name):
    telling = next(trial for trial in itertools.islice(trials(0), 200) if shown_by(trial, [name]))
    assert fault_with([], telling) is None


def test_the_sign_of_a_zero_counts_only_where_arithmetic_defines_it():
    same_values(torch.tensor(-0.0), torch.tensor(0.0), Precision.UNSIGNED, "a sum")
    with pytest.raises(AssertionError, match="signs of zero"):
        same_values(torch.tensor(-0.0), torch.tensor(0.0), Precision.BITWISE, "a product")


def test_a_process_that_is_killed_is_a_finding():
    with pytest.raises(ChildFailed, match="exit code -9"):
        run_in_child(lambda: os.kill(os.getpid(), 9))


WRITES_A_CACHE = """
dialect, target, follow_up, quantizer = "aten", "portable", None, None
precisions = dict(forward=[BITWISE])
dynamic_axes = lambda n, k: [None]
inputs = lambda seed, is_last, n, k: [data(seed, [4])]
state = dict(total=torch.zeros(4))

def forward(x, total):
    return (total.{}(x) * 2,)
"""


@needs_executorch
def test_a_file_that_forgets_its_state_is_a_finding(monkeypatch):
    forgetful = exportslim.lower(Case(WRITES_A_CACHE.format("add")).export(), "portable")
    monkeypatch.setattr(exportslim, "lower", lambda *_, **__: forgetful)
    with pytest.raises(ChildFailed, match="output 0 of forward in call 1 differs"):
        check_on_runtime(Case(WRITES_A_CACHE.format("add_")))


@needs_executorch
def test_random_programs_reach_bounded_attention_and_show_a_bug_in_it():
    name = "attention: the last visible key is left out"
    long = (Case(text) for _, text in itertools.islice(texts(0), 200) if ")[:, None]" in text)
    telling = next(case for case in long if not case.quantizer and shown_by(case, [name]))
    assert "passed" in check_on_runtime(telling)
