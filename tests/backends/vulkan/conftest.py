import functools

import pytest


@pytest.fixture(autouse=True, scope="package")
def _patterns_exported_once():
    """The backend exports its patterns anew for each partition, which takes far longer than these tests."""
    registry = pytest.importorskip("executorch.backends.vulkan.patterns.pattern_registry")
    with pytest.MonkeyPatch.context() as patch:
        for entry in registry.fusable_patterns.values():
            if entry.get_graphs_fn:
                patch.setattr(entry, "get_graphs_fn", functools.cache(entry.get_graphs_fn))
        yield
