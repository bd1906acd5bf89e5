import subprocess
import sys

from tests.kit import needs_executorch

SCRIPT = """
import gc, logging, warnings, torch, exportslim
program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
lower, root = exportslim.lower, logging.getLogger()
settings = lambda: (list(root.handlers), root.level, list(warnings.filters), gc.get_threshold())
before = settings()
lower(program)
assert settings() == before, settings()
"""


@needs_executorch
def test_lower_leaves_the_settings_of_the_process_alone_even_as_it_imports_executorch():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
