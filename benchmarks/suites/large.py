"""From a chat model in bfloat16 to a checked folder in 4 bits: the time and the memory that it takes."""

import tempfile

import exportslim
from benchmarks.processes import measured_anonymous
from benchmarks.suites.suite import Cells, Settings, Suite
from exportslim.frontend.stock_runner import sample
from exportslim.report import units
from exportslim.runtime import set_threads


def _measure(name: str, _: Settings) -> Cells:
    set_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        exported, seconds, peak = measured_anonymous(lambda: exportslim.export(name, folder, quantize="int4"))
        answer = sample(exported.folder)
    report = exported.report
    assert report.export and report.export.quality and report.lowering
    return {
        "export in 4 bits": {
            "CPU time": units.duration(seconds),
            "Peak memory": units.size(peak),
            "File": units.size(report.lowering.file_bytes),
            "KL divergence": f"{report.export.quality.kl_divergence:.3f}",
            answer.prompt: " ".join(answer.text.split()),
        }
    }


_CASES = {f"int4_{size}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
LARGE = Suite("Large models", _CASES, _measure)
