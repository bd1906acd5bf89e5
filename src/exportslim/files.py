"""Writing a file or a folder so that a failure or a signal leaves the old one as it was."""

import contextlib
import functools
import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from exportslim.errors import InputError

_TERMINATIONS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the place of ``path`` once the block has ended without an error."""
    try:
        is_device = os.path.exists(path) and not os.path.isfile(path)
        # A device or a pipe must not be replaced, and a symbolic link is written through, as ``open`` does.
        with open(path, "wb") if is_device else _draft_of(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Name a file in a folder that exists, is writable and has room."
        ) from error


@contextlib.contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty draft, which replaces the folder and all in it once the block has ended well."""
    destination = Path(os.path.realpath(path))
    draft, old = (
        nearest_existing(destination.parent) / f".exportslim-{secrets.token_hex(8)}" for _ in range(2)
    )
    try:
        with cleanup_before_termination():
            try:
                draft.mkdir()
                if destination.exists():
                    _copy_permissions(destination, draft)
                yield draft
                destination.parent.mkdir(parents=True, exist_ok=True)
                if destination.exists():
                    destination.rename(old)
                draft.rename(destination)
            finally:
                if old.exists() and not destination.exists():
                    old.rename(destination)
                for folder in (draft, old):
                    shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Name a folder that is writable and has room."
        ) from error


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


@contextlib.contextmanager
def cleanup_before_termination() -> Iterator[None]:
    """Let ``finally`` blocks run before SIGTERM or SIGHUP ends the process, unless the program handles it."""
    is_main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
    fatal = [number for number in _TERMINATIONS if is_main and signal.getsignal(number) is signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not interrupt the cleanup.
            raise SystemExit(128 + number)

    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def _draft_of(destination: Path) -> Iterator[BinaryIO]:
    draft, replaces = destination.parent / f".exportslim-{secrets.token_hex(8)}", destination.exists()
    with cleanup_before_termination():
        try:
            with open(
                draft, "xb", opener=functools.partial(os.open, mode=0o600 if replaces else 0o666)
            ) as file:
                if replaces:
                    _copy_permissions(destination, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(destination)
        finally:
            if os.path.lexists(draft):
                draft.unlink()


def _copy_permissions(old: Path, draft: Path) -> None:
    """Give an empty draft the old file's owner and permissions, so that nobody new can ever read it."""
    wanted, own = old.stat(), draft.stat()
    if (wanted.st_uid, wanted.st_gid) != (own.st_uid, own.st_gid):
        # Only a member may give a file to a group, and only root may give it to a user.
        with contextlib.suppress(OSError):
            os.chown(draft, -1, wanted.st_gid)
            os.chown(draft, wanted.st_uid, -1)
    if draft.stat().st_gid == wanted.st_gid:
        shutil.copystat(old, draft)  # This copies an access control list too.
    else:
        for_all = (wanted.st_mode >> 3) & wanted.st_mode & stat.S_IRWXO
        draft.chmod(wanted.st_mode & stat.S_IRWXU | for_all << 3 | for_all)
