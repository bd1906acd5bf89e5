"""The manual's examples run, its links lead somewhere, and each pass does what its example shows."""

import functools
import re
import sys
from pathlib import Path

import pytest
import torch

import exportslim
from exportslim.analysis.costs import Costs
from exportslim.backends.registry import GENERIC
from exportslim.graph.editor import Editor
from exportslim.pipeline import EXTRA_PASSES, PASSES
from tests.kit import export, optimized, randn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def examples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


class Reader(dict):
    """What an example may take the reader to have at hand."""

    def __missing__(self, name):
        if name not in (
            "torch",
            "exportslim",
            "model",
            "inputs",
            "calibration_set",
            "program",
            "result",
            "quantized",
        ):
            raise KeyError(name)
        return getattr(self, name)

    torch, exportslim = torch, exportslim
    model, inputs = torch.nn.Linear(8, 4).eval(), (randn(2, 8),)
    calibration_set = (inputs,)

    @functools.cached_property
    def program(self):
        return export(self.model, *self.inputs)

    @property
    def result(self):
        return exportslim.optimize(self.program)

    @property
    def quantized(self):
        pytest.importorskip("tosa_reference_model")
        from tests.backends.pt2e import quantized, tosa_quantizer

        return quantized(self.program, tosa_quantizer())


@pytest.fixture
def _leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if arm := sys.modules.get("executorch.backends.arm._passes.arm_pass_manager"):
        arm.clear_registered_pass_insertions()


@pytest.mark.usefixtures("_leave_no_trace")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(read(page))], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page):
    names = Reader(__name__=__name__)
    for example in examples(read(page)):
        if re.search(r"executorch|exportslim\.lower\(", example):
            pytest.importorskip("executorch")
        if "backends.arm" in example:
            pytest.importorskip("tosa_reference_model")
        exec(compile(example, page.name, "exec"), names)


def cost(program):
    return Costs(Editor(program), GENERIC.cost).total()


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_makes_of_its_example_what_the_manual_shows(name):
    preamble, *sections = read(ROOT / "docs" / "passes.md").split("\n## ")
    (section,) = [section for section in sections if section.startswith(f"`{name}`")]
    exec("\n".join(examples(preamble + section)), names := {})
    before, after, x = names["before"], names["after"], names["x"]
    torch.testing.assert_close(after(x), before(x))
    assert cost(optimized(before, x, by=name).after) == pytest.approx(cost(export(after, x)))


def test_the_manual_names_every_other_pass_and_every_public_name():
    assert [name for name in EXTRA_PASSES if f"`{name}`" not in read(ROOT / "docs" / "passes.md")] == []
    manual, results = "".join(map(read, PAGES)), {"Lowered", "Report", "Result", "Verification"}
    assert {name for name in exportslim.__all__ + exportslim.passes.__all__ if name not in manual} <= results


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read(page)):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        headings = re.findall(r"^#+ (.*)", read(linked), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_each_figure_of_the_readmes_results_is_on_the_page_of_benchmarks():
    results = read(ROOT / "README.md").partition("## Results")[2].partition("\n## ")[0]
    figures = re.findall(r"(?<![\w.-])\d+\.\d+", results)
    measured = re.findall(r"\d+\.\d+", read(ROOT / "docs" / "benchmarks.md"))
    assert figures and [figure for figure in figures if figure not in measured] == []
