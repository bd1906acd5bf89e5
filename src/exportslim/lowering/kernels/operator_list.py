"""Reading the ``kernels`` argument: the operators of a user's own build of the runtime."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from exportslim.errors import InputError

Entry: TypeAlias = str | os.PathLike[str]
OperatorList: TypeAlias = Entry | Iterable[Entry]

DEFAULT = "default"  # stands for the operators of the installed runtime

_NAME = re.compile(rf"{DEFAULT}|\w+::(\*|\w+(\.\w+)?)", re.ASCII)
_EXAMPLE = "such as aten::add.out"
_LARGEST_FILE = 16 << 20


def read_operator_list(given: OperatorList) -> frozenset[str]:
    """Return the names in entries that are each a file, or names with commas between them."""
    entries = [given] if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable) else given
    return frozenset(name for entry in entries for name in _names_in_entry(entry))


def _names_in_entry(entry: object) -> Iterable[str]:
    if not isinstance(entry, str | os.PathLike):
        raise InputError(f"The kernels hold {entry!r}. Pass a file, or names of operators, {_EXAMPLE}.")
    if isinstance(entry, str) and ("::" in entry or entry.strip() in (DEFAULT, "")):
        return _names_in_text(entry, "The list of kernels")
    path = Path(entry)
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is too large for a list of operators. Check the path.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(
            f"The list of kernels {path} cannot be read: {error.strerror}. "
            f"Pass a file, or full names of operators, {_EXAMPLE}."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save the list of operators as UTF-8.") from error
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return [_checked(name, str(path)) for name in _names_in_yaml(text, path)]
    if not (names := _names_in_text(text, str(path))):
        raise InputError(f"{path} lists no operators. Write one on each line, {_EXAMPLE}.")
    return names


def _names_in_text(text: str, origin: str) -> list[str]:
    words = re.findall(r"""[^\s,;"']+""", re.sub(r"#.*", "", text))
    return [_checked(word, origin) for word in words]


def _names_in_yaml(text: str, path: Path) -> Iterator[Any]:
    """Read a build's ``selected_operators.yaml``, a kernel library's ``functions.yaml`` or a plain list."""
    try:
        match yaml.safe_load(text):
            case {"operators": dict(operators) | list(operators), **rest}:
                yield from operators
                yield from [DEFAULT] if rest.get("include_all_operators") else []
            case list(declarations):
                yield from map(_declared_name, declarations)
            case _:
                raise InputError(f"{path} lists no operators. Pass your build's selected_operators.yaml.")
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Mend it.") from error


def _declared_name(declaration: Any) -> Any:
    match declaration:
        case {"op": str(name)} | {"func": str(name)}:
            name = name.partition("(")[0]
            return name if "::" in name else f"aten::{name}"
    return declaration


def _checked(name: Any, origin: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"{origin} has {name!r:.80}. Give each operator by its full name, {_EXAMPLE}.")
    return name
