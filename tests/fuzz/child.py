"""Running code in a forked process, so that an abort or a hang of the runtime is a finding like any other."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback

_SECONDS = 120


class ChildFailed(AssertionError):
    """Its first line is the child's error or its exit code, and the rest the end of what it printed."""


def run_in_child(action):
    """Return what the action returns, which must be small and plain."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile(buffering=0) as answer:
        child = multiprocessing.get_context("fork").Process(target=_logged, args=(action, log, answer))
        child.start()
        child.join(_SECONDS)
        child.kill()
        child.join()
        if child.exitcode:
            log.seek(0)
            printed = log.read().decode(errors="replace").strip()[-6000:]
            last_line = printed.rpartition("\n")[2]
            cause = last_line if child.exitcode == 1 else f"exit code {child.exitcode}: {last_line}"
            raise ChildFailed(f"{cause}\n{printed}")
        answer.seek(0)
        return pickle.load(answer)


def _logged(action, log, answer):
    gc.freeze()  # A collection would touch, and so copy, all of the parent's pages.
    os.dup2(log.fileno(), 2)
    with open(2, "w", closefd=False) as stream:  # pytest has replaced sys.stderr
        try:
            pickle.dump(action(), answer)
        except Exception as error:
            traceback.print_exc(limit=-6, file=stream)
            print(*f"{type(error).__name__}: {error}".split(), file=stream)
            sys.exit(1)
