"""The long runs: ``python -m tests.fuzz --programs 10000``, and ``--runtime`` for ``lower``."""

import argparse
import atexit
import gc
import itertools
import logging
import math
import sys
import time
import traceback
from pathlib import Path

import torch

from tests import phone
from tests.fuzz.campaign import Campaign, texts, trials
from tests.fuzz.plants import PLANTS, RUNTIME_PLANTS, fault_with, shown_by
from tests.fuzz.promises import FOLLOW_UPS
from tests.fuzz.running import Case
from tests.fuzz.sampling import shrunk

_PROGRESS_EVERY, _FREEZE_EVERY = 100, 10


def _options():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description="Check random programs.")
    parser.add_argument("--runtime", action="store_true", help="check lower on the runtime, and not optimize")
    parser.add_argument(
        "--cpu", choices=[*phone.CPUS, *phone.X86_CPUS], help="run the files on this processor"
    )
    parser.add_argument("--programs", type=int, default=2000, help="how many to check")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each gives about nine programs")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop early after this long")
    parser.add_argument("--faults", type=Path, default=Path("faults"), help="the folder for faulty programs")
    parser.add_argument("--shrink", action="store_true", help="shrink each faulty program, which is slow")
    parser.add_argument("--follow-up", choices=FOLLOW_UPS, help="give every program this slower check")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--replay", type=Path, nargs="+", metavar="FILE", help="check saved programs")
    mode.add_argument("--plants", action="store_true", help="count the programs that each planted bug takes")
    options = parser.parse_args()
    options.runtime |= options.cpu is not None
    return options


def _headline(fault):
    return f"{type(fault).__name__}: " + str(fault).strip().partition("\n")[0][:400]


def _in_time(items, options):
    deadline = time.monotonic() + 60 * options.minutes
    return itertools.takewhile(lambda _: time.monotonic() < deadline, items)


def _is_faulty(text, options):
    try:
        Campaign(options.runtime, options.follow_up, options.cpu).check(text)
    except Exception:
        return True
    return False


def _check_saving_fault(campaign, text, path):
    """Return whether the program counts. Whatever a check raises is a fault."""
    try:
        facts = campaign.check(text)
    except Exception as fault:
        campaign.kinds["faults"] += 1
        _save(text, path, _headline(fault))
        path.with_suffix(".txt").write_text(traceback.format_exc())
        return True
    for fact in (fact for fact in facts if "missing kernel" in fact):
        _save(text, path.with_stem(f"{path.stem}_not_run"), fact)
    return "passed" in facts


def _save(text, path, why):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(f"{path}: {why}", flush=True)


def _search(campaign, options):
    count = 0
    for seed, text in _in_time(texts(options.seed), options):
        path, faults = options.faults / f"seed_{seed}_program_{count + 1}.py", campaign.kinds["faults"]
        if not _check_saving_fault(campaign, text, path):
            continue
        count += 1
        if options.shrink and campaign.kinds["faults"] > faults:
            path.write_text(shrunk(seed, text, lambda smaller: _is_faulty(smaller, options)))
        if count % _PROGRESS_EVERY == 0:
            print(f"{count} programs, {campaign.kinds['faults']} faults, at seed {seed}", flush=True)
        if count % _FREEZE_EVERY == 1:
            gc.collect()
            gc.freeze()  # torch's caches only grow, and scanning them again is most of a collection
        if count == options.programs:
            break


def _check_programs(options):
    campaign = Campaign(options.runtime, options.follow_up, options.cpu)
    try:
        for path in options.replay or ():
            _check_saving_fault(campaign, path.read_text(), path)
        if not options.replay:
            _search(campaign, options)
    finally:  # Ctrl-C or a crash of the generator must not lose an hour's counts
        for what, count in sorted(campaign.kinds.items()):
            print(f"{count:7}  {what}")
    return bool(campaign.kinds["faults"])


def _try_plants(options):
    hidden = list(RUNTIME_PLANTS if options.runtime else PLANTS)
    tried = (Case(text) for _, text in texts(options.seed)) if options.runtime else trials(options.seed)
    for number, trial in enumerate(itertools.islice(_in_time(tried, options), options.programs), 1):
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
    if options.cpu:
        phone.built()  # A missing tool must end the run, and not count as a fault of each program.
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    gc.freeze()
    gc.set_threshold(50_000)  # tracing allocates heavily
    atexit.register(gc.unfreeze)  # Otherwise native modules report frozen objects as leaks.
    return _try_plants(options) if options.plants else _check_programs(options)


if __name__ == "__main__":
    sys.exit(main())
