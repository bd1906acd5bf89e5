"""Text that a language model writes itself, to calibrate on when the user gives none."""

import inspect
from typing import Any

import torch
from torch import Tensor

from exportslim.frontend.tokenizer import as_a_question, with_its_start
from exportslim.quantization.fast_products import fast_products

# They steer the texts apart, so that calibration meets prose, code, numbers and more than one language.
_OPENINGS = (
    "The history of",
    "It was late in the evening when",
    "import os\n\ndef",
    "Abstract. We show that",
    "WASHINGTON, March 3 -",
    "Problem: Solve for x.",
    "Chapter 1. General provisions\n\n1.",
    "Ingredients:\n-",
    "I bought this last week, and",
    "La ciudad de",
    "# Getting started\n\n",
    "In 1987, the company",
)
_QUESTIONS = (
    "Explain how a rainbow forms.",
    "Write a short email that moves a meeting to Friday.",
    "What is 17 times 24? Show the steps.",
    "Write a function that reverses a list.",
    "Give me advice for a first trip abroad.",
    "Tell me a story.",
)


@fast_products()
def written_by(model: Any, tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Return texts that are sampled from the model, all at once, each after a prompt of its own."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    texts, given = torch.randint(vocabulary, (count, length)), torch.zeros(count, length, dtype=torch.bool)
    for row in range(count if tokenizer is not None else 0):
        prompt = _prompt(tokenizer, row)[: length // 2]
        texts[row, : len(prompt)], given[row, : len(prompt)] = torch.tensor(prompt) % vocabulary, True
    keyword, cache = cache_keyword(model), None
    for at in range(1, length):
        output = model(input_ids=texts[:, at - 1 : at], use_cache=True, return_dict=True, **{keyword: cache})
        cache = output[keyword]
        texts[:, at] = texts[:, at].where(given[:, at], _sampled(output.logits[:, -1]))
    return list(texts)


def cache_keyword(model: Any) -> str:
    """Return the name of the argument that takes a cache. A checkpoint's own code may have the older one."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _prompt(tokenizer: Any, row: int) -> list[int]:
    """A chat model gets a question for every third text."""
    if row % 3 == 2 and (question := as_a_question(tokenizer, _QUESTIONS[row // 3 % len(_QUESTIONS)])):
        return tokenizer(with_its_start(tokenizer, question), add_special_tokens=False).input_ids
    return tokenizer(_OPENINGS[(row - row // 3) % len(_OPENINGS)]).input_ids


def _sampled(logits: Tensor) -> Tensor:
    """Return one token a row. ``multinomial`` is slower, since it draws a number for every token."""
    cumulative = logits.softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, torch.rand(len(logits), 1) * cumulative[:, -1:])
    return drawn[:, 0].clamp(max=logits.shape[-1] - 1)
