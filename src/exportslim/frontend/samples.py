"""The user's own texts, images and sound, read from ordinary files."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from exportslim.errors import ExportslimError, InputError, summary_of
from exportslim.extras import require_extra

MOST_SAMPLES = 64
_LONGEST_SIDE = 2048  # No model reads more, and a phone's photographs would fill gigabytes.


@dataclass(frozen=True)
class Medium:
    """A kind of input. ``read`` returns the samples in one file."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path], list[Any]]


def read_samples(given: Any, medium: Medium) -> list[Any]:
    """Return up to ``MOST_SAMPLES`` from a file, a folder or a list of those, spread evenly over them all."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(paths, list | tuple) or not all(isinstance(x, str | os.PathLike) for x in paths):
        raise InputError(
            f"The inputs are a {type(given).__name__}. Pass a file, a folder or a list of files."
        )
    samples = []
    for file in spread([file for path in paths for file in _files_in(Path(path), medium)], MOST_SAMPLES):
        try:
            samples += medium.read(file)
        except ExportslimError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {file} as {medium.name}: {summary_of(error)}. Save it again, or leave it out."
            ) from error
    if not samples:
        raise InputError(f"There is no {medium.name} in {given}. Give files that end in {_listed(medium)}.")
    return spread(samples, MOST_SAMPLES)


def spread(items: list[Any], count: int) -> list[Any]:
    """Return at most this many items, at even steps, since a data set may be sorted."""
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def _files_in(path: Path, medium: Medium) -> Iterator[Path]:
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.suffix.lower() in medium.suffixes and file.is_file() and not is_hidden:
                yield file
    elif not path.exists():
        raise InputError(f"{path} does not exist. Check the path of --inputs.")
    elif path.suffix.lower() not in medium.suffixes:
        raise InputError(
            f"The model takes {medium.name}, which {path} is not. Give files that end in {_listed(medium)}."
        )
    else:
        yield path


def _listed(medium: Medium) -> str:
    return ", ".join(medium.suffixes)


def _document(file: Path) -> list[str]:
    text = file.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it has zero bytes, as UTF-16 does")
    return [text] if text.strip() else []


def _lines(file: Path) -> list[str]:
    return [line.strip() for text in _document(file) for line in text.split("\n") if line.strip()]


def _image(file: Path) -> list[Any]:
    require_extra("transformers", "Pillow", ["PIL"])
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        upright = ImageOps.exif_transpose(image)
    if upright.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range")
    if upright.mode.startswith("I;16"):  # A conversion would clip these.
        upright = Image.fromarray((numpy.asarray(upright) >> 8).astype(numpy.uint8))
    (colored := upright.convert("RGB")).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return [colored]


def sound_at(rate: int, seconds: int) -> Medium:
    """Return the medium whose samples are the start of a sound, as one channel of floats at this rate."""

    def read(file: Path) -> list[Any]:
        require_extra("transformers", "soundfile and soxr", ["soundfile", "soxr"])
        import soundfile
        import soxr

        own_rate = soundfile.info(file).samplerate
        channels, _ = soundfile.read(file, seconds * own_rate, dtype="float32", always_2d=True)
        return [soxr.resample(channels.mean(1), own_rate, rate)] if len(channels) else []

    return Medium("sound", (".wav", ".flac", ".ogg", ".opus", ".mp3"), read)


DOCUMENTS = Medium("UTF-8 text", (".txt", ".md"), _document)
LINES = Medium("UTF-8 text", (".txt", ".md"), _lines)
IMAGES = Medium("image data", (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"), _image)
