"""The folder that ``export`` writes. It replaces nothing but what an earlier export wrote."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from exportslim.errors import InputError
from exportslim.files import atomic_folder, nearest_existing
from exportslim.lowering import Lowered
from exportslim.report import Report

MODEL = "model.pte"
_REPORTS = ("report.html", "report.json")
_OF_FILE_MANAGERS = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Exported:
    """A folder for an app, and how it was made."""

    folder: Path
    report: Report
    lowered: Lowered = field(repr=False)


def check_destination(folder: str | os.PathLike[str]) -> None:
    path = Path(os.path.realpath(folder))
    try:
        if path.exists() and not path.is_dir():
            raise InputError(f"Cannot write {folder}: it is a file. Name a new folder.")
        if os.path.ismount(path) or path == Path.cwd():
            raise InputError(f"Cannot replace {folder}, which is in use. Name a new folder inside it.")
        if path.exists() and (others := set(os.listdir(path)) - _exported_files(path) - _OF_FILE_MANAGERS):
            raise InputError(
                f"Cannot write {folder}: it holds {min(others)}, which no export wrote and would be lost. "
                "Name a new or an empty folder."
            )
        tempfile.TemporaryFile(dir=nearest_existing(path.parent)).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Name a folder that is writable."
        ) from error


def check_is_outside(path: str | os.PathLike[str] | None, folder: str | os.PathLike[str]) -> None:
    if path is not None and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(f"{path} is inside {folder}, which is written whole. Name a place outside it.")


def write_folder(
    folder: str | os.PathLike[str], lowered: Lowered, report: Report, save_the_rest: Callable[[Path], None]
) -> Exported:
    assert report.export
    with atomic_folder(folder) as draft:
        lowered.save(draft / MODEL)
        save_the_rest(draft)
        files = sorted([*os.listdir(draft), *_REPORTS])
        report = replace(report, export=replace(report.export, files=files))
        for name in _REPORTS:
            report.save(draft / name)
        check_destination(folder)  # A file may have been put there meanwhile.
    return Exported(Path(folder), report, lowered)


def _exported_files(folder: Path) -> set[str]:
    """Return the files that the folder's report lists, or none if it has no such report."""
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return set(json.loads((folder / "report.json").read_bytes())["export"]["files"])
    return set()
