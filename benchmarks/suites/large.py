"""From a chat model in bfloat16 to a checked folder in 4 bits: the time and the memory that it takes."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.exporters import EXPORT_LLM, Exported, by_baseline, by_exportslim
from benchmarks.suites.suite import Cell, Cells, Settings, Suite
from exportslim.frontend.stock_runner import sample
from exportslim.report import units


class _Model(NamedTuple):
    checkpoint: str
    has_baseline: bool = True


def _usage(exported: Exported) -> str:
    return f"{units.duration(exported.seconds)}, {units.size(exported.peak_bytes)}"


def _measure(model: _Model, settings: Settings) -> Cells:
    cells: dict[str, Cell] = {EXPORT_LLM: "not run"}
    with tempfile.TemporaryDirectory() as name:
        if model.has_baseline:
            cells[EXPORT_LLM] = _usage(
                by_baseline(EXPORT_LLM, model.checkpoint, settings.cache or Path(name))
            )
        cells["exportslim"] = _usage(by_exportslim(model.checkpoint, folder := Path(name, "app")))
        report, answer = json.loads((folder / "report.json").read_bytes()), sample(folder)
    cells["File"] = units.size(report["lowering"]["file_bytes"])
    cells["KL divergence"] = f"{report['export']['quality']['kl_divergence']:.3f}"
    cells[answer.prompt] = " ".join(answer.text.split())
    return {"CPU time and peak memory of an export in 4 bits": cells}


_CASES = {
    "int4_135M": _Model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "int4_360M": _Model("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "int4_1.7B": _Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", has_baseline=False),
}
LARGE = Suite("Large models", _CASES, _measure)
