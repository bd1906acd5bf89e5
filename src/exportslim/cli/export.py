"""``exportslim export``: a Hugging Face checkpoint in, a folder for an app out."""

from argparse import Namespace

from exportslim.cli import steps
from exportslim.cli.screen import Screen
from exportslim.errors import ExportslimError
from exportslim.frontend import Exported, export
from exportslim.frontend.folder import check_is_outside
from exportslim.report import export as export_tables
from exportslim.report import quantization, units
from exportslim.report.outcome import outcome
from exportslim.verification.on_runtime import obstacle_to_running

_PASSED_ON = (
    *("task", "context", "chunk", "image_size", "revision", "trust_remote_code"),
    *("quantize", "max_error", "verify", "tolerance", "kernels"),
)


def run(options: Namespace, screen: Screen) -> None:
    check_is_outside(options.report, options.folder)
    with screen.step(f"Exporting {options.source}") as show:
        exported = export(
            options.source,
            options.folder,
            options.target or "xnnpack",
            inputs=options.samples,
            prefer=options.prefer or "speed",
            progress=show,
            **{name: getattr(options, name) for name in _PASSED_ON},
            **steps.pass_options(options),
        )
    report, facts = exported.report, exported.report.export
    assert facts
    steps.save_report(report, options, screen)
    tables = [
        *export_tables.tables(facts),
        *(each.top(options.top) for each in quantization.tables(report.quantization)),
    ]
    screen.show(outcome(report), *tables)
    screen.say(f"Wrote {exported.folder}: {', '.join(facts.files)}", "bold")
    if facts.task == "text-generation" and not obstacle_to_running(exported.lowered):
        _show_sample(exported, screen)


def _show_sample(exported: Exported, screen: Screen) -> None:
    from exportslim.frontend.stock_runner import sample

    try:
        with screen.step("Running ExecuTorch's text runner"):
            found = sample(exported.folder)
    except ExportslimError as error:
        screen.warning(error)
        return
    screen.say(f"\n> {found.prompt}", "bold")
    screen.say(f"{found.text}\n")
    if found.tokens_per_second:
        screen.say(
            f"The stock runner made {units.count(found.tokens_per_second)} tokens a second on this machine."
        )
