import dataclasses
import importlib.util
import json
import shutil

import torch

import exportslim
from exportslim.cli import steps
from exportslim.pipeline import PASS_NAMES
from tests.kit import needs_executorch
from tests.verification.programs import export, randn

CUSTOM = """
import dataclasses, torch

@torch.library.custom_op("cli_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(torch.empty_like)

@dataclasses.dataclass
class Answer:
    y: torch.Tensor

torch.export.register_dataclass(Answer, serialized_type_name="custom.Answer")
"""


def test_help_and_wrong_paths_do_not_wait_for_torch(new_process):
    script = "import sys; from exportslim.cli import main; main(['inspect', 'absent']); print(*sys.modules)"
    assert "torch" not in new_process("-c", script).out.split()
    assert "optimize" in new_process("-m", "exportslim", "--help").out


def test_a_pt2_comes_out_verified_with_its_extra_files(command, model, tmp_path):
    source, output = tmp_path / "mon modèle [1].PT2", tmp_path / "résultat final.PT2"
    shutil.copy(model, source)
    outcome = command("optimize", source, "-o", output, "--report", tmp_path / "report.json")
    assert outcome.code == 0, outcome.err
    assert all(words in outcome.out for words in ("Optimized for generic", "Arithmetic", "Same results"))
    extra = {"labels.txt": ""}
    with output.open("rb") as file:
        exportslim.verify(torch.export.load(model), torch.export.load(file, extra_files=extra))
    assert extra == {"labels.txt": "cat dog"}
    assert json.loads((tmp_path / "report.json").read_text())["changes"]


def test_passes_can_be_switched_off(command, model, tmp_path):
    disable = [word for name in PASS_NAMES for word in ("--disable", name)]
    outcome = command("optimize", model, "-o", tmp_path / "out.pt2", "--no-verify", *disable)
    assert "Not verified." in outcome.out
    assert len(torch.export.load(tmp_path / "out.pt2").graph.nodes) == len(
        torch.export.load(model).graph.nodes
    )


def test_a_pte_runs_on_the_runtime_or_the_missing_extra_is_named(command, model, tmp_path):
    outcome = command("optimize", model, "-o", tmp_path / "out.PTE")
    if not importlib.util.find_spec("executorch"):
        assert outcome.code == 2
        assert "exportslim[executorch]" in outcome.err
        return
    from exportslim.runtime import LoadedMethod

    assert "Planned memory" in outcome.out
    (got,) = LoadedMethod((tmp_path / "out.PTE").read_bytes())(randn(3, 4))
    torch.testing.assert_close(got, torch.export.load(model).module()(randn(3, 4)))
    assert "is a .pte" in command("inspect", tmp_path / "out.PTE").err


def test_custom_operators_and_types_load_with_import_and_quantized_ones_without(new_process, tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM)
    spec = importlib.util.spec_from_file_location("custom", tmp_path / "custom.py")
    spec.loader.exec_module(custom := importlib.util.module_from_spec(spec))
    quantize = lambda x: torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8)
    torch.export.save(export(lambda m, x: custom.Answer(quantize(custom.twice(x)))), tmp_path / "in.pt2")
    torch.export.save(export(lambda m, x: custom.Answer(x + 1)), tmp_path / "typed.pt2")
    script = """
from exportslim.cli import main
for arguments in ["in.pt2"], ["typed.pt2"], ["in.pt2", "--import", "custom"]:
    print("code", main(["optimize", "-o", "out.pt2", *arguments]))
"""
    outcome = new_process("-c", script)
    assert [line for line in outcome.out.splitlines() if "code" in line] == ["code 2", "code 2", "code 0"]
    operator, kind = [line for line in outcome.err.splitlines() if not line.endswith("...")]
    assert "cli_test.twice" in operator
    assert kind.endswith("--import custom")


def test_a_result_that_differs_is_not_written(command, model, tmp_path, monkeypatch):
    wrong = export(lambda m, x: x + 1)
    faulty = lambda *args, **options: dataclasses.replace(
        exportslim.optimize(*args, **options), program=wrong
    )
    monkeypatch.setattr(steps, "optimize", faulty)
    (tmp_path / "out.pt2").write_bytes(b"old")
    outcome = command("optimize", model, "-o", tmp_path / "out.pt2")
    assert outcome.code == 1
    assert "output differs" in outcome.err
    assert (tmp_path / "out.pt2").read_bytes() == b"old"


def test_ctrl_c_while_writing_leaves_the_old_output_and_nothing_else(command, model, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    (tmp_path / "out.pt2").write_bytes(b"old")
    outcome = command("optimize", model, "-o", tmp_path / "out.pt2")
    assert outcome.code == 130
    assert "Interrupted" in outcome.err
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("out.pt2", b"old")]


def test_passes_can_be_watched_and_their_constants_limited(command, tmp_path):
    model, slim, dumps = tmp_path / "model.pt2", tmp_path / "slim.pt2", tmp_path / "dumps"
    torch.export.save(export(lambda _, x: x.t().t() + torch.ones(3, 4).tril()), model)
    outcome = command("optimize", model, "-o", slim, "-v", "--dump-dir", dumps, "--max-constant-growth", 0)
    assert "folding" in outcome.err and len(list(dumps.iterdir())) > 1
    assert "tril" in str(torch.export.load(slim).graph)
    assert "folding" not in command("optimize", model, "-o", slim).err
    assert "tril" not in str(torch.export.load(slim).graph)


@needs_executorch
def test_every_stage_of_lowering_is_shown_with_its_time_and_can_be_switched_off(command, model, tmp_path):
    dumps, report = tmp_path / "dumps", tmp_path / "report.json"
    options = ["-v", "--dump-dir", dumps, "--report", report, "--disable", "update_in_place", "--quantize"]
    outcome = command("optimize", model, "-o", tmp_path / "out.pte", *options)
    stages = json.loads(report.read_text())["lowering"]["stage_seconds"]
    assert {"prepare", "emit"} < stages.keys() and "update_in_place" not in stages
    for stage in stages:
        (dump,) = dumps.glob(f"*_stage_{stage}.fx.txt")
        assert all(f"The stage {stage} took" in text for text in (outcome.err, dump.read_text()))
