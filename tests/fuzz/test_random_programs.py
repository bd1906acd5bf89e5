"""A quick share of the long run, from fixed seeds."""

import itertools
import pkgutil

import pytest

from tests.fuzz.campaign import Campaign
from tests.fuzz.on_runtime import check_on_runtime
from tests.fuzz.plants import PLANTS, planted, shown_by
from tests.fuzz.promises import check
from tests.fuzz.sampling import sample, shrunk
from tests.kit import needs_executorch

_PROGRAMS_A_TEST = 25


@pytest.mark.parametrize("seed", [0, 100, 200])
def test_random_programs_keep_every_promise(seed):
    campaign = Campaign(seed)
    for _, text, trial in itertools.islice(campaign.trials(), _PROGRAMS_A_TEST):
        print(text)  # shown if the check fails
        campaign.check(trial)
    assert campaign.kinds["rewritten"] > _PROGRAMS_A_TEST / 2
    assert len(campaign.passes) >= 6


def test_a_seed_always_gives_the_same_programs():
    assert sample(1) == sample(1) != sample(2)


def test_a_program_shrinks():
    text = max(sample(1), key=len)
    assert len(shrunk(1, text, lambda _: True)) < len(text) / 2


@pytest.mark.parametrize("name", PLANTS)
def test_a_plant_names_a_function_that_exists_and_puts_it_back(name):
    path = f"exportslim.{PLANTS[name][0]}"
    real = pkgutil.resolve_name(path)
    with planted(name):
        assert pkgutil.resolve_name(path) is not real
    assert pkgutil.resolve_name(path) is real


@pytest.mark.parametrize("name", ["settling: results may alias", "settling: stale strides stay"])
def test_random_programs_show_a_planted_bug(name):
    trials = itertools.islice(Campaign(0).trials(), 200)
    telling = next(trial for _, _, trial in trials if shown_by(trial, [name]))
    assert check(telling, follow_up=False).passes


@needs_executorch
def test_a_random_program_runs_on_the_real_runtime():
    trials = itertools.islice(Campaign(0).trials(), 10)
    assert any(check_on_runtime(trial.case, trial.expected, trial.program) for _, _, trial in trials)
