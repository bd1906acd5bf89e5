import importlib.metadata
import importlib.util
import re

import pytest


def test_inspect_shows_work_changes_and_what_is_outside(command, model, tmp_path):
    outcome = command("inspect", model, "--report", tmp_path / "report.html")
    assert outcome.code == 0, outcome.err
    assert re.search(r"Work by module.*linear +96 FLOP", outcome.out, re.DOTALL)
    assert re.search(r"What changed.*\.py:\d+", outcome.out, re.DOTALL)
    if importlib.util.find_spec("executorch"):
        assert re.search(r"Outside the delegate.*cumsum", outcome.out, re.DOTALL)
    else:
        assert "exportslim[executorch]" in outcome.out
    assert "Work by module" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_bench_compares_with_stock(command, model):
    pytest.importorskip("executorch")
    can_profile = not importlib.metadata.version("executorch").startswith("1.4")
    outcome = command("bench", model, "--rounds", 2, "--threads", 1, "--profile")
    assert re.search(r"Speedup over stock lowering: [\d.]+x \([\d.]+x to [\d.]+x\)", outcome.out)
    assert all(words in outcome.out for words in ("1 thread", "Planned memory", "File size", "Same results"))
    assert outcome.code == (0 if can_profile else 2)
    assert bool(re.search(r"cumsum\.out +outside", outcome.out)) == can_profile


def test_the_demo_verifies_and_measures(command):
    pytest.importorskip("executorch")
    outcome = command("demo", "--layers", 1, "--rounds", 1)
    assert outcome.code == 0, outcome.err
    assert "Same results" in outcome.out
    assert outcome.out.startswith("Speedup over stock lowering")


@pytest.mark.parametrize("option", ["--threads=0", "--tolerance=-1", "--tolerance=nan", "--tolerance=tight"])
def test_a_senseless_number_is_a_usage_error(option, command, model):
    with pytest.raises(SystemExit, match="2"):
        command("bench", model, option)
