"""The long run: ``python -m tests.fuzz --programs 10000``."""

import argparse
import gc
import itertools
import logging
import math
import sys
import time
import traceback
from pathlib import Path

import torch

from exportslim.pipeline import PASS_NAMES
from tests.fuzz.campaign import Campaign
from tests.fuzz.plants import PLANTS, fault_with, shown_by
from tests.fuzz.promises import FAULTS, FOLLOW_UPS, Refused, check, prepare
from tests.fuzz.sampling import shrunk

_PROGRESS_EVERY = 250


def _options():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description="Check optimize on random programs.")
    parser.add_argument("--programs", type=int, default=10_000, help="how many to check")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each gives about nine programs")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop early after this long")
    parser.add_argument("--faults", type=Path, default=Path("faults"), help="the folder for faulty programs")
    parser.add_argument("--shrink", action="store_true", help="shrink each faulty program, which is slow")
    parser.add_argument("--follow-up", choices=FOLLOW_UPS, help="give every program this slower check")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--replay", type=Path, metavar="FILE", help="check one saved program")
    mode.add_argument("--plants", action="store_true", help="count the programs that each planted bug takes")
    return parser.parse_args()


def _headline(fault):
    return str(fault).strip().partition("\n")[0]


def _is_faulty(text):
    try:
        check(prepare(text))
    except Refused:
        return False
    except FAULTS:
        return True
    return False


def _within_limits(trials, options):
    deadline = time.monotonic() + 60 * options.minutes
    timely = itertools.takewhile(lambda _: time.monotonic() < deadline, trials)
    return enumerate(itertools.islice(timely, options.programs), 1)


def _hunt(options):
    campaign = Campaign(options.seed, options.follow_up)
    try:
        return _check_all(campaign, options)
    finally:  # Ctrl-C or a crash of the generator must not lose an hour's counts
        rewrites = [(f"rewritten by {name}", campaign.passes[name]) for name in PASS_NAMES]
        for what, count in [*sorted(campaign.kinds.items()), *rewrites]:
            print(f"{count:7}  {what}")


def _check_all(campaign, options):
    faults = 0
    for number, (seed, text, trial) in _within_limits(campaign.trials(), options):
        try:
            campaign.check(trial)
        except FAULTS as fault:
            faults += 1
            path = options.faults / f"seed_{seed}_program_{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".txt").write_text(traceback.format_exc())
            path.write_text(shrunk(seed, text, _is_faulty) if options.shrink else text)
            print(f"{path}: {_headline(fault)}", flush=True)
        if number % _PROGRESS_EVERY == 0:
            print(f"{number} programs, {faults} faults, at seed {seed}", flush=True)
            gc.freeze()  # torch's caches only grow, and scanning them again is most of a collection
    print(f"{faults:7}  faults")
    return bool(faults)


def _try_plants(options):
    hidden = list(PLANTS)
    for number, (_, _, trial) in _within_limits(Campaign(options.seed).trials(), options):
        if (caught := shown_by(trial, hidden)) and (fault := fault_with([], trial)):
            print(f"{number:7}  fails with no bug planted: {_headline(fault)}")
            continue
        for name, fault in caught.items():
            hidden.remove(name)
            print(f"{number:7}  {name} ({_headline(fault)})", flush=True)
        if not hidden:
            break
    for name in hidden:
        print(f" missed  {name}")
    return bool(hidden)


def main():
    options = _options()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    gc.freeze()
    if options.replay:
        print(check(prepare(options.replay.read_text())))
        return False
    return _try_plants(options) if options.plants else _hunt(options)


if __name__ == "__main__":
    sys.exit(main())
