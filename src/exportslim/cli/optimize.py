"""``exportslim optimize``: a ``.pt2`` in, a verified ``.pt2`` or ``.pte`` out."""

from argparse import Namespace
from dataclasses import replace

from exportslim.backends.registry import get_target
from exportslim.cli import steps
from exportslim.cli.screen import Screen
from exportslim.lowering import Lowered
from exportslim.report import quantization, units
from exportslim.report.outcome import outcome

_CALLS_TO_VERIFY = 4  # Quantization has already run all of the calls.


def run(options: Namespace, screen: Screen) -> None:
    wants_pte = options.output.suffix.lower() == ".pte"
    target = get_target(options.target or ("xnnpack" if wants_pte or options.quantize else "generic"))
    archive = steps.load(options, screen)
    program, facts = archive.program, None
    calls = steps.calls(program, options, screen)
    if wants_pte and not options.quantize:
        steps.check_can_verify(program, target, options)
    if options.quantize:
        quantized = steps.quantized(program, target, calls, options, screen)
        program, facts = quantized.program, quantized.report.quantization
        calls = calls and calls[:_CALLS_TO_VERIFY]
    result = (steps.lowered if wants_pte else steps.optimized)(program, target, options, screen)
    verdict = steps.verdict(program, result, calls, options, screen)

    # The file is written before any table, since a reader that closes the pipe early ends the command.
    with screen.step(f"Writing {options.output}"):
        product = result if isinstance(result, Lowered) else replace(archive, program=result.program)
        product.save(options.output)
    steps.save_report(report := replace(result.report, quantization=facts), options, screen)

    screen.show(outcome(report), *(table.top(options.top) for table in quantization.tables(facts)))
    screen.say(verdict)
    if facts and options.verify:
        screen.say("That check does not involve the float program, so --max-error does not apply to it.")
    screen.say(f"Wrote {options.output} ({units.size(options.output.stat().st_size)})", "bold")
