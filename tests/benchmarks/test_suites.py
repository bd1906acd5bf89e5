import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import processors
from benchmarks.cases.control_flow import CONTROL_FLOW, FLAT, REAL
from benchmarks.suites.suite import FAILS, Suite
from exportslim.benchmarking.timing import Spread


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_the_flat_form_does_the_same_work(name):
    results = []
    for operators in (REAL, FLAT):
        torch.manual_seed(0)
        case = CONTROL_FLOW[name](operators)
        results.append(case.export().module()(*case.inputs))
    torch.testing.assert_close(*results)


def test_a_mean_says_when_it_leaves_a_case_out():
    cells = {"a": Spread(1, 2, 3), "b": 8.0, "c": FAILS}
    (table,) = Suite("S", {}, print).tables({name: {"t": {"x": cell}} for name, cell in cells.items()})
    assert [row[1] for row in table.rows] == [
        "2.00 (1.00 to 3.00)",
        "8.00",
        FAILS,
        "4.00 (2 of 3)",
    ]


_ONE_TINY_MODEL = """
import importlib.util, json, torch
import benchmarks.preload
from benchmarks.cases.case import Case
from benchmarks.suites.models import measure_model
from benchmarks.suites.suite import Settings

without = [] if importlib.util.find_spec("openvino") else ["OpenVINO"]
case = Case(torch.nn.Linear(4, 4), (torch.randn(2, 4),))
print(json.dumps(measure_model(lambda: case, Settings((1, 2), 1, without=without)), default=vars))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_run_fills_every_table_for_every_baseline():
    """In a new process, since the suite forks and this one has threads."""
    pytest.importorskip("executorch.backends.transforms.propagate_view_copy_permute_pass")
    for module in ("transformers", "torchvision", "onnxruntime", "onnxscript"):
        if not find_spec(module):
            pytest.skip(f"needs {module}")
    command, root = [sys.executable, "-c", _ONE_TINY_MODEL], Path(__file__).parents[2]
    printed = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True, text=True).stdout
    tables = json.loads(printed.splitlines()[-1])
    assert "failures" not in tables
    assert [title for title, cells in tables.items() if FAILS in cells.values()] == []
    for threads in ("1 thread", "2 threads"):
        speedups = tables[f"speedup over stock, {threads}"]
        assert all(
            speedups[name]["median"] > 0 for name in ("ExecuTorch's passes", "ONNX Runtime", "exportslim")
        )
    assert tables["lowering"]["Times faster"] > 0
    assert {"stock", "ONNX Runtime", "exportslim"} <= set(tables["peak memory at run time"])


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_the_flag_that_is_cleared_is_that_of_avx512():
    """Torch ships cpuinfo's header. Flags that only 32-bit x86 has take no place."""
    header = (Path(torch.__file__).parent / "include" / "cpuinfo.h").read_text()
    fields = header.partition("struct cpuinfo_x86_isa {")[2].partition("};")[0]
    flags = re.findall(r"bool (\w+);", re.sub(r"#if CPUINFO_ARCH_X86\n.*?#endif", "", fields, flags=re.S))
    assert (flags[processors._AVX2], flags[processors._AVX512]) == ("avx2", "avx512f")
