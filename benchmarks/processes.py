"""The time and peak memory of a piece of work, in a process of its own. Linux only."""

import gc
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from exportslim.benchmarking.timing import timed
from exportslim.errors import ExportslimError, summary_of
from exportslim.resources import release_freed_memory

T = TypeVar("T")

_RESET_PEAK = "5"  # see clear_refs in proc(5)
_SECONDS_BETWEEN_SAMPLES = 0.05


class ChildFailed(ExportslimError):
    """The work raised, or its process died."""


@dataclass(frozen=True)
class Usage:
    """CPU time, resident memory at the start, and the most that was added to it at any moment."""

    seconds: float
    bytes_before: int
    bytes_added: int


def measured(work: Callable[[], T]) -> tuple[T, Usage]:
    gc.collect()
    release_freed_memory()  # or the work could fill freed pages unseen
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _status("VmRSS")
    result, seconds = timed(work)
    return result, Usage(seconds, before, _status("VmHWM") - before)


def measured_command(command: list[str]) -> tuple[float, int]:
    """Return a command's CPU time on one thread, and its peak of memory that no file stands behind.

    The kernel keeps no such peak, so it is sampled.
    """

    def run() -> int:
        with tempfile.TemporaryFile("w+") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            process, peak = subprocess.Popen(command, stdout=log, stderr=log, env=environment), 0
            while process.poll() is None:
                peak = max(peak, _status("RssAnon|RssShmem", process.pid))
                time.sleep(_SECONDS_BETWEEN_SAMPLES)
            if process.returncode:
                log.seek(0)
                raise ChildFailed(f"{command[2]} ended with code {process.returncode}: {log.read()[-500:]}")
        return peak

    peak, seconds = timed(run)
    return seconds, peak


def in_child(work: Callable[[], T], start_method: str = "fork") -> T:
    """Return what the work returns in another process. Fork only before a runtime has started threads."""
    context = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_outcome, args=(work, sender))
    child.start()
    sender.close()
    try:
        outcome = receiver.recv()
    except EOFError:
        child.join()
        raise ChildFailed(f"The process ended with code {child.exitcode}.") from None
    child.join()
    if isinstance(outcome, ChildFailed):
        raise outcome
    return outcome


def _send_outcome(work: Callable[[], object], sender: Connection) -> None:
    try:
        sender.send(work())
    except ChildFailed as failure:
        sender.send(failure)
    except Exception as error:  # as text, since not every exception can be pickled
        traceback.print_exc()
        sender.send(ChildFailed(summary_of(error)))


def _status(fields: str, process: int | str = "self") -> int:
    """Return the sum of some fields in bytes. A process that has just ended has none of them."""
    found = re.findall(rf"(?:{fields}):\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return sum(map(int, found)) * 1024
