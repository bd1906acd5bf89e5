import dataclasses
import json
import re

import pytest
import torch
from torch import nn

import exportslim
from exportslim.graph.journal import Note
from exportslim.report import Report, join_reports, make_report, sections, units
from exportslim.report.lowering_facts import LoweringFacts, MissingKernel, SlowFallback, Undelegated
from exportslim.report.record import Round, Timing
from exportslim.report.table import Table
from exportslim.report.tally import Tally, tally_by_module
from tests.verification.programs import export

HOSTILE = "<script>alert(1)</script> [bold] \x1b[31m"
FACTS = LoweringFacts(2, (Undelegated("forward", "cumsum", "a.0.b", "", 64),), 1000, 2500, 12345, 4096)


def note(text="why", size=1, pass_name="layout", source="/home/me/model.py:7: y = x.t()"):
    return Note(pass_name, text, "node", "permute", "block", source, size)


def report(changes=(), reasons=(), dialect="ATen", before=4, after=3):
    tallied = Round("forward", dialect, {"": Tally(before, 10, 10, 10)}, {"": Tally(after, 5, 10, 0)})
    return Report("xnnpack", list(changes), list(reasons), [tallied])


def test_work_is_counted_for_the_module_that_does_it():
    program = export(lambda m, x: m.linear(x).t().reshape(-1), linear=nn.Linear(4, 5))
    assert tally_by_module(program.graph_module) == {
        "linear": Tally(operators=1, arithmetic=2 * 3 * 4 * 5, bytes_written=60, bytes_moved=0),
        "": Tally(operators=2, arithmetic=0, bytes_written=60, bytes_moved=60),
    }


def test_bodies_of_control_flow_are_counted():
    module = export(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))).graph_module
    made = make_report(exportslim.get_target("generic"), module, module, [], [])
    assert sections.totals(made).rows[0] == ["As exported", "Operators", "4", "4", "same"]


def test_joining_keeps_every_change_and_each_passes_last_reasons():
    first = report([note("a")], [note("old"), note("kept", pass_name="attention")])
    joined = join_reports({"forward": [first, report([note("b")], [note("new")], "edge")]}, FACTS)
    assert [n.text for n in joined.changes] == ["a", "b"]
    assert [n.text for n in joined.reasons] == ["kept", "new"]
    assert [row[0] for row in sections.totals(joined).rows if row[0]] == [
        "As exported",
        "In the edge dialect",
    ]
    assert joined.lowering == FACTS


def test_rounds_in_one_dialect_chain_and_methods_add_up():
    joined = join_reports(
        {"a": [report(before=9, after=6), report(before=6, after=5)], "b": [report([note()])]}
    )
    assert sections.totals(joined).rows[0][2:] == ["13", "8", "-38.5%"]
    assert joined.changes[0].node == "b: node"


def test_equal_reasons_share_a_row_and_the_largest_come_first():
    rows = sections.reasons(report(reasons=[note("one", 500), note("two", 400), note("two", 800)])).rows
    assert rows == [
        ["1.2 kB", "2", "layout", "two", "permute", "model.py:7: y = x.t()"],
        ["500 B", "1", "layout", "one", "permute", "model.py:7: y = x.t()"],
    ]


def test_text_shows_the_npu_and_merges_repeated_blocks():
    text = str(dataclasses.replace(report(), lowering=FACTS))
    assert re.search(r"NPU cycles +12,345.*NPU SRAM +4.1 kB", text, re.DOTALL)
    assert "a.*.b" in text


def test_text_and_page_open_with_what_the_user_gets_and_not_with_counts():
    facts = dataclasses.replace(FACTS, npu_cycles=None)
    shown = dataclasses.replace(report(after=9), lowering=facts, timing=Timing(0.012, 1.7, 1))
    for text in (str(shown), shown.to_html()):
        words = ["12 ms", "1.70 times", "2.5 kB", "1 kB", "1 operator", "cumsum", "not times", "+125.0%"]
        places = list(map(text.index, words))
        assert places == sorted(places)


def test_text_and_page_show_what_lowering_found():
    facts = dataclasses.replace(
        FACTS,
        undelegated=(Undelegated("forward", "cumsum", "", "", 64, "no such node"),),
        delegate_bytes=36_000_000,
        kernels=("aten::cumsum.out", "aten::sort.values"),
        missing_kernels=(MissingKernel("forward", "sort", "head", "/a/m.py:3: x.sort()", "None", "Link"),),
        slow_fallbacks=(SlowFallback("forward", "cumsum", "", "", 0.8),),
    )
    shown = dataclasses.replace(report(), lowering=facts)
    for text in (str(shown), shown.to_html()):
        for words in ("no such node", "36 MB", "aten::cumsum.out", "m.py:3: x.sort()", "None. Link.", "80%"):
            assert words in text


def test_names_from_the_model_are_never_markup():
    hostile = dataclasses.replace(report([note(HOSTILE)], [note(source=HOSTILE)]), target=HOSTILE)
    for html in (hostile.to_html(), hostile._repr_html_()):
        assert "<script" not in html
        assert "&lt;script&gt;" in html
    assert "[bold]" in str(hostile)
    assert "\x1b" not in str(hostile)


def test_the_page_is_whole_and_needs_no_other_file(tmp_path):
    many = dataclasses.replace(report(reasons=[note(f"reason {i}") for i in range(30)]), lowering=FACTS)
    many.save(tmp_path / "report.HTML")
    page = (tmp_path / "report.HTML").read_text(encoding="utf-8")
    assert page.lstrip().startswith("<!doctype html>")
    assert all(f"reason {i}<" in page for i in range(30))
    assert not re.search(r"src=|href=|url\(|@import", page)
    assert "<html" not in many._repr_html_()


def test_json_has_a_version_and_every_field(tmp_path):
    dataclasses.replace(report([note()]), lowering=FACTS).save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert list(saved) == [
        "version",
        "target",
        "changes",
        "reasons",
        "rounds",
        "lowering",
        "quantization",
        "timing",
        "export",
    ]
    assert saved["version"] == 1
    assert saved["changes"][0]["source"] == note().source
    assert saved["rounds"][0]["after"][""]["operators"] == 3
    assert saved["lowering"]["undelegated"][0]["operator"] == "cumsum"


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(exportslim.InputError, match=r"\.json or \.html"):
        report().save(tmp_path / "report.txt")


def test_sizes_keep_three_digits():
    assert list(map(units.size, [0, 999, 999.7, 1234, 2e15])) == [
        "0 B",
        "999 B",
        "1 kB",
        "1.23 kB",
        "2,000 TB",
    ]


def test_markdown_aligns_figures_and_escapes_bars():
    table = Table("T", ["a", "n"], [["x|y", "1"], ["z", "2"]], ["n"]).top(1)
    assert table.markdown() == "### T\n\n| a | n |\n| --- | ---: |\n| x\\|y | 1 |\n"
    assert table.omitted == 1
