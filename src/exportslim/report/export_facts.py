"""What ``export`` made of a checkpoint, and how it compares with transformers, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LanguageQuality:
    """A quantized language model against transformers in float32, on text that calibration did not see."""

    tokens: int
    is_text_the_users: bool
    kl_divergence: float
    perplexity: float
    float_perplexity: float
    top1_agreement: float


@dataclass(frozen=True)
class ExportFacts:
    """The folder as a whole.

    Attributes:
        methods: Each with its inputs and outputs, in words.
        largest_error: The largest difference from transformers, as a share of that output's largest value.
            None if nothing was compared.
        is_file_compared: Whether that was found for the file on the runtime, and not for the float program.
        unchecked: What this machine could not show.
    """

    source: str
    task: str
    methods: list[str]
    outputs_compared: int
    largest_error: float | None
    is_file_compared: bool
    unchecked: list[str]
    quality: LanguageQuality | None
    files: list[str] = field(default_factory=list)
