"""A tokenizer of transformers, as ExecuTorch's text runner reads it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jinja2

FILE = "tokenizer.json"
_PROBE = "It's 1,024 km to Zürich.\n\nprint(x_1)"


def is_made_up(tokenizer: Any) -> bool:
    """Whether transformers found no vocabulary. It then makes one up from the special tokens."""
    return len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1


def as_a_question(tokenizer: Any, text: str) -> str | None:
    """Return a chat's first turn, or None if there is no template, or it refuses a turn by the user alone."""
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    except jinja2.TemplateError:
        return None


def with_its_start(tokenizer: Any, prompt: str) -> str:
    """Put the first token before a prompt where the tokenizer would, since the runner does not."""
    start = tokenizer.bos_token
    is_added = start and tokenizer(_PROBE).input_ids[0] == tokenizer.bos_token_id
    return start + prompt if is_added and not prompt.startswith(start) else prompt


def adapt_to_runner(folder: Path) -> None:
    """Write the marking of spaces as a normalizer, since the runner has no pre-tokenizer ``Metaspace``."""
    if not (path := folder / FILE).exists():
        return
    parts = json.loads(path.read_bytes())
    if (marking := parts.get("pre_tokenizer") or {}).get("type") != "Metaspace":
        return
    steps = [parts["normalizer"]] if parts.get("normalizer") else []
    if marking.get("prepend_scheme") != "never":
        steps.append({"type": "Prepend", "prepend": marking["replacement"]})
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": marking["replacement"]})
    parts |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    path.write_text(json.dumps(parts, ensure_ascii=False), encoding="utf-8")


def fault_in_runner(tokenizer: Any) -> str | None:
    """Return what goes wrong when the runner reads the saved tokenizer, if anything does."""
    from pytorch_tokenizers import CppHFTokenizer

    with tempfile.TemporaryDirectory() as name:
        tokenizer.save_pretrained(folder := Path(name))
        adapt_to_runner(folder)
        if not (folder / FILE).exists():
            return f"it has no form as a {FILE}"
        want = tokenizer(_PROBE, add_special_tokens=False).input_ids
        probe = _PROBE if tokenizer.unk_token_id not in want else "a b"
        try:
            (native := CppHFTokenizer()).load(str(folder / FILE))
            got = native.encode(probe, 0, 0)
        except RuntimeError:
            return "it is of a kind that the runner lacks"
    is_same = got == tokenizer(probe, add_special_tokens=False).input_ids
    return None if is_same else "the runner splits text otherwise than transformers does"
