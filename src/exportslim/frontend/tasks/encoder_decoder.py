"""Speech to text and translation: ``encoder`` and ``text_decoder``, as the stock speech runner calls them.

The runner hands the encoder's one result to every step and never reads it. So that result holds the keys and
values of all cross-attention, and no step projects them again.
"""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor
from torch.export import Dim
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticLayer
from transformers.modeling_outputs import BaseModelOutput

from exportslim.errors import InputError
from exportslim.frontend.cache import CacheBuffers
from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.comparison import Pair, Runner
from exportslim.frontend.request import Request
from exportslim.frontend.samples import LINES, Medium, sound_at, spread
from exportslim.frontend.tasks.task import PROCESSOR_FILES, Head, Task, positions_of, token_metadata
from exportslim.frontend.tracing import trace
from exportslim.verification.execution import Programs

_CONTEXT, _SECONDS = 512, 30
_STEPS, _SOURCES_TO_CALIBRATE, _STEPS_TO_CALIBRATE = 6, 16, 12


class Encoder(torch.nn.Module):
    """Returns ``[2 * layers, heads, length, depth]``. A first step finds them, and its rest is dead code."""

    def __init__(self, model: Any):
        super().__init__()
        self.model = model

    def forward(self, source: Tensor) -> Tensor:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.model(source, decoder_input_ids=torch.zeros(1, 1, dtype=torch.long), cache=cache, use_cache=True)
        return torch.cat(
            [x for layer in cache.cross_attention_cache.layers for x in (layer.keys, layer.values)]
        )


class TextDecoder(torch.nn.Module):
    def __init__(self, model: Any, context: int, encoded: Tensor, width: int):
        super().__init__()
        self.model, self._width = model, width
        cache = Cache(layers=[StaticLayer(context) for _ in range(len(encoded) // 2)])
        self._logits(torch.zeros(1, 1, dtype=torch.long), encoded, cache)
        self.cache = CacheBuffers(cache)

    def forward(self, decoder_input_ids: Tensor, encoded: Tensor, cache_position: Tensor) -> Tensor:
        logits = self._logits(decoder_input_ids, encoded, cache := self.cache.open(cache_position[0]))
        self.cache.close(cache)
        return logits

    def _logits(self, token: Tensor, encoded: Tensor, own: Cache) -> Tensor:
        cross = DynamicCache()
        for index in range(len(own)):
            cross.update(encoded[2 * index, None], encoded[2 * index + 1, None], index)
        # With a filled cache the model reads only the shape of the encoder's states.
        states = BaseModelOutput(torch.zeros(1, encoded.shape[2], self._width))
        cache = EncoderDecoderCache(own, cross)
        return self.model(encoder_outputs=states, decoder_input_ids=token, cache=cache, use_cache=True).logits


class EncoderDecoder(Task):
    options = ("context",)

    def __init__(self, head: Head, checkpoint: Checkpoint, request: Request):
        if not checkpoint.config.is_encoder_decoder:
            raise InputError(
                f"{checkpoint.name} is no encoder with a decoder, which {head.name} needs. "
                "Export it by hand with torch.export, for exportslim optimize."
            )
        super().__init__(head, checkpoint, request)
        self._config = checkpoint.config.get_text_config(decoder=True)
        self.context = self._length(positions_of(self._config), _CONTEXT)

    @abstractmethod
    def _examples(self) -> list[Tensor]:
        """Return a short input of the encoder and the longest. An axis on which they differ is dynamic."""

    @abstractmethod
    def _prepared(self, sample: Any) -> Tensor: ...

    def trace(self) -> Programs:
        encoder, (short, longest) = Encoder(self.model), self._examples()
        encoded = encoder(short)
        most_encoded = encoded if short.shape == longest.shape else encoder(longest)
        width = self.model.get_encoder()(short)[0].shape[-1]
        step = (torch.zeros(1, 1, dtype=torch.long), encoded, torch.zeros(1, dtype=torch.long))
        decoder = TextDecoder(self.model, self.context, encoded, width)
        return {
            "encoder": trace(encoder, (short,), (_dynamic_axes(short, longest),)),
            "text_decoder": trace(decoder, step, (None, _dynamic_axes(encoded, most_encoded), None)),
        }

    def output_names(self) -> dict[str, list[str]]:
        return {"encoder": ["encoded"], "text_decoder": ["logits"]}

    def metadata(self) -> dict[str, Any]:
        # optimum-executorch reads the longest text from get_max_seq_len, and the speech runner reads neither.
        found = token_metadata(self.model, self.context, self.context)
        return found | {"enable_dynamic_shape": False, "decoder_start_token_id": self._start}

    def backend_config(self) -> Any:
        # The runtime copies a planned input on each call, and ``encoded`` takes megabytes.
        planner = MemoryPlanningPass(alloc_graph_input=False)
        return ExecutorchBackendConfig(memory_planning_pass={"text_decoder": planner})

    def pairs(self, runner: Runner) -> Iterator[Pair]:
        for number, source in enumerate([*self._examples()[::-1], *map(self._prepared, self.samples[:1])], 1):
            tokens = torch.randint(self._config.vocab_size, (1, min(_STEPS, self.context)))
            tokens[0, 0] = self._start
            want = self.model(source, decoder_input_ids=tokens, use_cache=False).logits[0]
            encoded = runner.run("encoder", (source,)).outputs[0].clone()
            for at, step in enumerate(_steps(tokens[0], encoded)):
                (got,) = runner.run("text_decoder", step).outputs
                yield Pair(f"the logits at position {at} for input {number}", want[at], got.flatten())

    def calibration(self) -> list[tuple[str, Any]]:
        """The decoder is calibrated on what the model itself makes of each input."""
        calls: list[tuple[str, Any]] = []
        for source in map(self._prepared, spread(self.samples, _SOURCES_TO_CALIBRATE)):
            tokens, states = torch.tensor([[self._start]]), self.model.get_encoder()(source)
            while tokens.shape[1] < min(_STEPS_TO_CALIBRATE, self.context):
                logits = self.model(encoder_outputs=states, decoder_input_ids=tokens, use_cache=False).logits
                tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
            steps = _steps(tokens[0], Encoder(self.model)(source))
            calls += [("encoder", (source,)), *(("text_decoder", step) for step in steps)]
        return calls

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.model.generation_config.to_json_file(folder / "generation_config.json")

    @property
    def _start(self) -> int:
        generation = self.model.generation_config
        known = (generation.decoder_start_token_id, generation.bos_token_id, generation.pad_token_id, 0)
        return next(token for token in known if token is not None)


class Translation(EncoderDecoder):
    def _examples(self) -> list[Tensor]:
        vocabulary = self.model.get_input_embeddings().num_embeddings
        return [
            torch.randint(3, vocabulary, (1, length)) for length in (min(24, self.context - 1), self.context)
        ]

    def _prepared(self, sample: str) -> Tensor:
        return self.preprocessor(
            sample, truncation=True, max_length=self.context, return_tensors="pt"
        ).input_ids

    def _medium(self) -> Medium:
        return LINES


class SpeechToText(EncoderDecoder):
    def _examples(self) -> list[Tensor]:
        if self.preprocessor is None:
            config = self.checkpoint.config
            return list(torch.randn(2, 1, config.num_mel_bins, 2 * config.max_source_positions))
        rate = self._extractor.sampling_rate
        return [self._prepared(torch.randn(seconds * rate).numpy() / 10) for seconds in (2, _SECONDS)]

    def _prepared(self, sample: numpy.ndarray) -> Tensor:
        rate = self._extractor.sampling_rate
        features = self._extractor(sample[: _SECONDS * rate], sampling_rate=rate, return_tensors="pt")
        return features[self.model.main_input_name].float().contiguous()

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.preprocessor is not None:
            self._extractor.save_pretrained(folder)

    @property
    def _extractor(self) -> Any:
        return getattr(self.preprocessor, "feature_extractor", self.preprocessor)

    def _medium(self) -> Medium:
        return sound_at(self._extractor.sampling_rate, _SECONDS)

    def _read_preprocessor(self) -> Any:
        has_tokenizer = super()._read_preprocessor() is not None
        auto_class = transformers.AutoProcessor if has_tokenizer else transformers.AutoFeatureExtractor
        return self._read("preprocessor", auto_class, PROCESSOR_FILES)


def _steps(tokens: Tensor, encoded: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    return [(token.view(1, 1).clone(), encoded, torch.tensor([at])) for at, token in enumerate(tokens)]


def _dynamic_axes(short: Tensor, longest: Tensor) -> dict[int, Any]:
    pairs = enumerate(zip(short.shape, longest.shape, strict=True))
    return {axis: Dim.DYNAMIC(min=1, max=most) for axis, (size, most) in pairs if size != most}
