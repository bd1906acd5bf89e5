"""What a report says of an exported checkpoint."""

from collections.abc import Iterator

from exportslim.report import units
from exportslim.report.export_facts import ExportFacts, LanguageQuality
from exportslim.report.table import Table


def tables(facts: ExportFacts | None) -> list[Table]:
    if facts is None:
        return []
    rows = [
        ("Task", facts.task),
        *(("Method", method) for method in facts.methods),
        ("Verified", _verdict(facts)),
    ]
    rows += [
        *(_quality(facts.quality) if facts.quality else ()),
        *(("Unchecked", text) for text in facts.unchecked),
    ]
    return [Table(f"Exported from {facts.source}", ["Measure", "Result"], rows)]


def _verdict(facts: ExportFacts) -> str:
    if facts.largest_error is None:
        return "Nothing was compared with transformers."
    subject = "The file, on the runtime," if facts.is_file_compared else "The float program, in PyTorch,"
    outputs = units.counted(facts.outputs_compared, "output")
    return (
        f"{subject} matches transformers in {outputs}, to {facts.largest_error:.1e} of their largest values."
    )


def _quality(quality: LanguageQuality) -> Iterator[tuple[str, str]]:
    text = "your text" if quality.is_text_the_users else "text that the float model wrote"
    tokens = units.counted(quality.tokens, "token")
    yield (
        "KL divergence",
        f"{quality.kl_divergence:.3g} from the float model, as a mean over {tokens} of {text}",
    )
    yield "Perplexity", f"{quality.perplexity:.4g}, where the float model has {quality.float_perplexity:.4g}"
    yield "Top-1 agreement", f"{quality.top1_agreement:.1%} of the likeliest tokens are the float model's"
