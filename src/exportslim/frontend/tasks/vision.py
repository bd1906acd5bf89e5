"""Image classification, detection, segmentation and depth: ``forward(pixel_values)`` at one size."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from exportslim.errors import ExportWarning, InputError
from exportslim.extras import require_extra
from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.comparison import Pair, Runner
from exportslim.frontend.failures import reading
from exportslim.frontend.request import Request
from exportslim.frontend.samples import IMAGES, Medium
from exportslim.frontend.tasks.task import PROCESSOR_FILES, Head, Task
from exportslim.frontend.tracing import trace
from exportslim.verification.execution import Programs

_SIDE = 512  # of the square image that shows what the preprocessor makes


class ImageModel(torch.nn.Module):
    def __init__(self, model: Any, outputs: tuple[str, ...]):
        super().__init__()
        self.model, self._outputs = model, outputs

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        output = self.model(pixel_values=pixel_values, return_dict=True)
        return tuple(output[name] for name in self._outputs)


class Vision(Task):
    options = ("image_size",)

    def __init__(self, head: Head, checkpoint: Checkpoint, request: Request):
        super().__init__(head, checkpoint, request)
        channels, size = (
            getattr(checkpoint.config, "num_channels", 3),
            getattr(checkpoint.config, "image_size", None),
        )
        self._mode = "L" if channels == 1 else "RGB"
        if self.preprocessor is not None:
            require_extra("transformers", "Pillow", ["PIL"])
            from PIL import Image

            with reading(checkpoint.name, "preprocessor"):
                channels, *size = self._pixels(Image.new("RGB", (_SIDE, _SIDE))).shape[1:]
                if request.image_size and list(request.image_size) != size:
                    self._resize_preprocessor(size, request.image_size)
        if not (size := request.image_size or size):
            raise InputError(f"{checkpoint.name} does not say what size its images have. Pass --image-size.")
        self._shape = (1, channels, *((size, size) if isinstance(size, int) else size))

    def _resize_preprocessor(self, old: Sequence[int], new: Sequence[int]) -> None:
        """Scale the preprocessor's sizes, so that an app that follows it makes images for the file."""
        from PIL import Image

        down, across = new[0] / old[0], new[1] / old[1]
        self.preprocessor = copy.deepcopy(self.preprocessor)
        for name in ("size", "crop_size"):
            for key, length in dict(sizes := getattr(self.preprocessor, name, None) or {}).items():
                factor = down if "height" in key else across if "width" in key else max(down, across)
                sizes[key] = round(length * factor)
        if (made := list(self._pixels(Image.new("RGB", (_SIDE, _SIDE))).shape[2:])) != list(new):
            message = f"The preprocessor makes images of {made}. Resize them to {list(new)} in your app."
            warnings.warn(message, ExportWarning, stacklevel=2)

    def trace(self) -> Programs:
        return {"forward": trace(ImageModel(self.model, self.head.outputs), (torch.randn(self._shape),))}

    def pairs(self, runner: Runner) -> Iterator[Pair]:
        module = ImageModel(self.model, self.head.outputs)
        for number, pixels in enumerate(
            [torch.randn(self._shape), *map(self._prepared, self.samples[:2])], 1
        ):
            outputs = zip(
                self.head.outputs, module(pixels), runner.run("forward", (pixels,)).outputs, strict=True
            )
            yield from (Pair(f"{name} for image {number}", want, got) for name, want, got in outputs)

    def calibration(self) -> list[tuple[str, Any]]:
        return [("forward", (self._prepared(sample),)) for sample in self.samples]

    def _pixels(self, image: Any) -> Tensor:
        return self.preprocessor(images=image.convert(self._mode), return_tensors="pt")[
            "pixel_values"
        ].float()

    def _prepared(self, image: Any) -> Tensor:
        """A preprocessor may keep an image's proportions, which the file cannot."""
        if (pixels := self._pixels(image)).shape != self._shape:
            pixels = F.interpolate(pixels, self._shape[2:], mode="bilinear", antialias=True)
        return pixels.contiguous()

    def _medium(self) -> Medium:
        return IMAGES

    def _read_preprocessor(self) -> Any:
        # A checkpoint of timm has the preprocessor's settings in its configuration.
        names = ("config.json",) if hasattr(self.checkpoint.config, "pretrained_cfg") else PROCESSOR_FILES
        return self._read("preprocessor", transformers.AutoImageProcessor, names)
