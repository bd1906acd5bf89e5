import importlib.util

import pytest

collect_ignore_glob = [] if all(map(importlib.util.find_spec, ("transformers", "executorch"))) else ["*.py"]


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
