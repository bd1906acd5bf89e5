"""A static cache of transformers as a module's buffers, which the caller's position drives."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from exportslim.errors import InputError

# A layer's count of its tokens, and what it stores by position, as transformers names them.
_COUNTS = ("cumulative_length", "cumulative_length_linear")
_BY_POSITION = ("keys", "values")


def static_cache(config: Any, context: int) -> cache_utils.Cache:
    """Return an empty cache in which every attention layer has a slot for each position.

    A sliding layer of transformers counts in Python, which export cannot follow. The mask alone then makes
    the window, and lowering reads only the slots inside it.
    """
    cache = cache_utils.StaticCache(config, context)
    for index, layer in enumerate(cache.layers):
        if not isinstance(layer, cache_utils.StaticSlidingWindowLayer):
            continue
        if type(layer) is cache_utils.StaticSlidingWindowLayer:
            whole = cache_utils.StaticLayer(context)
        elif type(layer) is cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer:
            whole = cache_utils.LinearAttentionAndStaticFullAttentionLayer(context, layer.number_of_states)
        else:
            raise InputError(f"The model's cache has a {type(layer).__name__}, which cannot be exported.")
        whole.is_sliding = True
        cache.layers[index] = whole
    return cache


class CacheBuffers(torch.nn.Module):
    """Holds the tensors of a cache that one call has filled, which is how their shapes are known."""

    def __init__(self, filled: cache_utils.Cache):
        super().__init__()
        self._template = filled
        for name, attribute, tensor in _tensors_in(filled):
            if attribute not in _COUNTS:
                self.register_buffer(name, tensor.zero_(), persistent=False)

    @property
    def is_empty(self) -> bool:
        return not any(True for _ in self.buffers())

    @property
    def is_recurrent(self) -> bool:
        return any(attribute == "recurrent_states" for _, attribute, _ in _tensors_in(self._template))

    def open(self, position: Tensor) -> cache_utils.Cache:
        """Return the cache for a call whose first token is at this position.

        The mask hides the keys of an earlier text. All other state restarts at position 0, since a runner's
        reset does nothing but go back there.
        """
        tensors = {}
        for name, attribute, tensor in _tensors_in(self._template):
            if attribute in _COUNTS:
                tensors[id(tensor)] = position.clone()
            elif attribute in _BY_POSITION:
                tensors[id(tensor)] = getattr(self, name)
            else:
                tensors[id(tensor)] = getattr(self, name).masked_fill(position == 0, 0)
        return copy.deepcopy(self._template, tensors)

    def close(self, cache: cache_utils.Cache) -> None:
        """Keep what the call left in the cache."""
        for name, attribute, tensor in _tensors_in(cache):
            if attribute not in _COUNTS and tensor is not getattr(self, name):
                getattr(self, name).copy_(tensor)


def _tensors_in(cache: cache_utils.Cache) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor of each layer, after a name for it and the attribute that holds it."""
    for index, layer in enumerate(cache.layers):
        for attribute, held in vars(layer).items():
            for key, value in held.items() if isinstance(held, dict) else [("", held)]:
                if isinstance(value, Tensor):
                    yield f"layer_{index}_{attribute}{key}", attribute, value
