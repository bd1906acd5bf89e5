"""The ``exportslim`` command. Nothing here imports torch before the arguments and files look right."""

import importlib
from collections.abc import Sequence

from exportslim.cli.arguments import parse
from exportslim.cli.paths import check_paths
from exportslim.cli.screen import open_screen
from exportslim.errors import ExportslimError, InputError, is_out_of_memory
from exportslim.files import cleanup_before_termination

_FAULT, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_NO_MEMORY = "The process ran out of memory. Close other programs, or use a machine with more memory."


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    with cleanup_before_termination(), open_screen(options.verbose) as screen:
        try:
            check_paths(options)
            with screen.step("Loading torch"):
                command = importlib.import_module(f"exportslim.cli.{options.command}")
            command.run(options, screen)
        except Exception as error:
            if is_out_of_memory(error):
                screen.error(_NO_MEMORY, error)
                return _FAULT
            if not isinstance(error, ExportslimError):
                raise
            screen.error(str(error), error)
            return _BAD_INPUT if isinstance(error, InputError) else _FAULT
        except KeyboardInterrupt:
            screen.remark("Interrupted. No file is left half written.")
            return _INTERRUPTED
    return 0
