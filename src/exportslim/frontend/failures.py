"""One message, with the cause and the fix, for each way in which a checkpoint cannot be read."""

import contextlib
from collections.abc import Iterator

from huggingface_hub import errors as hub

from exportslim.errors import ExportslimError, InputError, causes_of, is_out_of_memory, summary_of

_LOG_IN = "log in with: hf auth login"
# The first that matches counts, since a gated repository is also one that was not found.
_BY_TYPE: dict[type[BaseException], str] = {
    hub.GatedRepoError: f"is gated. Accept its terms on its page of the hub, and {_LOG_IN}",
    hub.RepositoryNotFoundError: "is neither a folder nor a model on the hub. "
    f"Check the name, which is like owner/model. For a private model, {_LOG_IN}",
    hub.RevisionNotFoundError: "has no such revision. Pass one of its branches, tags or commits.",
    hub.HFValidationError: "is neither a folder nor a name on the hub. Check the path.",
    hub.HfHubHTTPError: f"was refused by the hub ({{cause}}). Check the name, or try later. "
    f"If it is private, {_LOG_IN}",
    hub.LocalEntryNotFoundError: "is not in the cache, and the hub cannot be reached. "
    "Connect to the network and unset HF_HUB_OFFLINE, or pass a folder that holds the checkpoint.",
}


@contextlib.contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    """Turn what transformers raises while it reads a part of a checkpoint into an ``InputError``."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ExportslimError) or is_out_of_memory(error):
            raise
        raise InputError(_explanation(name, part, error)) from error


def _explanation(name: str, part: str, error: Exception) -> str:
    causes = list(causes_of(error))
    for kind, words in _BY_TYPE.items():
        for cause in causes:
            if isinstance(cause, kind) and not isinstance(cause, hub.RemoteEntryNotFoundError):
                return f"{name} {words.format(cause=summary_of(cause))}"
    if "trust_remote_code" in str(error):
        return f"{name} has code of its own, which was not run. If you trust it, pass --trust-remote-code."
    if "git-lfs" in str(error):
        return f"{name} has Git LFS pointers in place of its {part}. Fetch them with: git lfs pull"
    if isinstance(error, ImportError):
        return f"Reading the {part} of {name} needs another package. {summary_of(error)}."
    return (
        f"Cannot read the {part} of {name}. {summary_of(error)}. If the checkpoint is incomplete or damaged, "
        "download or save it again. If it is of a new architecture, upgrade transformers."
    )
