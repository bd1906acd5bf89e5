"""From a chat model in bfloat16 to a checked folder in 4 bits: the time and the memory that it takes."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.suites.export import CONTEXT, export_in_4_bits
from benchmarks.suites.suite import Cell, Cells, Settings, Suite
from exportslim.frontend.stock_runner import sample
from exportslim.report import units


class _Model(NamedTuple):
    checkpoint: str
    fits_export_llm: bool = True  # in 24 GB of memory


def _usage(seconds: float, peak: int) -> str:
    return f"{units.duration(seconds)}, {units.size(peak)}"


def _measure(model: _Model, settings: Settings) -> Cells:
    from benchmarks import export_llm

    cells: dict[str, Cell] = {"export_llm": "not run"}
    with tempfile.TemporaryDirectory() as name:
        if model.fits_export_llm:
            _, seconds, peak = export_llm.exported(model.checkpoint, settings.cache or Path(name), CONTEXT)
            cells["export_llm"] = _usage(seconds, peak)
        cells["exportslim"] = _usage(*export_in_4_bits(model.checkpoint, folder := Path(name, "app")))
        report, answer = json.loads((folder / "report.json").read_bytes()), sample(folder)
    cells["File"] = units.size(report["lowering"]["file_bytes"])
    cells["KL divergence"] = f"{report['export']['quality']['kl_divergence']:.3f}"
    cells[answer.prompt] = " ".join(answer.text.split())
    return {"CPU time and peak memory of an export in 4 bits": cells}


_CASES = {
    "int4_135M": _Model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "int4_360M": _Model("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "int4_1.7B": _Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", fits_export_llm=False),
}
LARGE = Suite("Large models", _CASES, _measure)
