"""``export``: from a Hugging Face checkpoint to a folder that ExecuTorch's stock runners take.

This file does not import transformers, so that its absence shows only in a call.
"""

import os
from collections.abc import Callable, Collection
from typing import Any

import torch

from exportslim.backends.registry import get_target
from exportslim.backends.target import Target
from exportslim.extras import require_executorch, require_extra
from exportslim.frontend.folder import Exported, check_destination, check_is_outside
from exportslim.frontend.request import Request
from exportslim.isolation import isolated
from exportslim.quantization.progress import open_progress

__all__ = ["Exported", "export"]


@isolated()
def export(
    source: str | os.PathLike[str] | torch.nn.Module,
    folder: str | os.PathLike[str],
    target: Target | str = "xnnpack",
    *,
    task: str | None = None,
    context: int | None = None,
    chunk: int | None = None,
    image_size: tuple[int, int] | None = None,
    preprocessor: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
    inputs: Any = None,
    max_error: float | None = None,
    prefer: str = "speed",
    verify: bool = True,
    tolerance: float | None = None,
    disable: Collection[str] = (),
    kernels: Any = None,
    max_constant_growth: int | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[str], object] | None = None,
) -> Exported:
    """Write ``model.pte``, what prepares its inputs, its labels and the report to a folder.

    Args:
        source: A name on the Hugging Face hub, a checkpoint's folder, or a model of transformers,
            which is left as it is.
        folder: A new or empty folder, or an earlier export. It appears whole or not at all.
        target: A ``Target``, or the name of a preset.
        task: By default, the one that the checkpoint was saved for.
        context: The most tokens in a text.
        chunk: The most tokens in one call of a language model.
        image_size: The height and width of the pixels. By default, what a square image gives.
        preprocessor: A tokenizer or a processor, in place of the checkpoint's.
        revision: A branch, a tag or a commit on the hub.
        trust_remote_code: Whether the checkpoint's own code may run.
        quantize: A scheme of ``quantize``.
        inputs: A file or a folder of texts, images or sound, or a list of files, to calibrate on.
        max_error: The limit on the error of quantizing. By default only ``auto`` has one.
        prefer: As in ``quantize``.
        verify: Whether to compare the file with transformers.
        tolerance: The largest error to accept in that, as a share of an output's largest value.
        disable, kernels, max_constant_growth, dump_dir: As in ``lower``.
        progress: Is called with a line for each step. By default a terminal shows a spinner.
    """
    request = Request(
        target=get_target(target),
        task=task,
        context=context,
        chunk=chunk,
        image_size=image_size,
        preprocessor=preprocessor,
        scheme=quantize,
        inputs=inputs,
        max_error=max_error,
        prefer=prefer,
        verify=verify,
        tolerance=tolerance,
        disable=frozenset([disable] if isinstance(disable, str) else disable),
        kernels=kernels,
        max_constant_growth=max_constant_growth,
        dump_dir=dump_dir,
    )
    check_destination(folder)
    check_is_outside(dump_dir, folder)
    require_executorch()
    require_extra("transformers", "transformers", ["transformers"])
    from exportslim.frontend.checkpoint import open_checkpoint
    from exportslim.frontend.steps import export_checkpoint

    # Examples and calibration text are random. The same seed gives the same file, and the caller's is kept.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([]),
        open_progress(progress) as shown,
    ):
        torch.default_generator.manual_seed(0)
        shown.say("Reading the configuration")
        return export_checkpoint(open_checkpoint(source, revision, trust_remote_code), folder, request, shown)
