"""A backend is one folder: no source file outside ``backends/`` names it."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src" / "exportslim"
BACKEND = re.compile("xnnpack|vela|ethos|tosa|cadence|vulkan|core.?ml|cortex.m|cmsis", re.IGNORECASE)
# A parameter's default, a fallback for an option that was not given, and the help that says so.
DEFAULT_TARGET = re.compile(r'target\b.*(?<![=!])= "xnnpack"|target or \(?"xnnpack"|default: xnnpack', re.I)


def names_a_backend(line):
    return bool(BACKEND.search(DEFAULT_TARGET.sub("", line)))


def test_no_backend_is_named_outside_its_folder():
    files = [path for path in SOURCE.rglob("*.*") if path.suffix in (".py", ".html")]
    assert len(files) > 100
    assert [
        f"{path.relative_to(SOURCE)}:{number}: {line.strip()}"
        for path in files
        if not path.is_relative_to(SOURCE / "backends")
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if names_a_backend(line)
    ] == []


def test_only_a_default_target_is_excused():
    assert not names_a_backend('    target: Target | str = "xnnpack",')
    assert names_a_backend('if target.name == "xnnpack":')
    assert names_a_backend("# Vela's estimate")
