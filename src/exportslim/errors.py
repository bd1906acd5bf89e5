"""The errors that exportslim raises on purpose."""


class ExportslimError(Exception):
    """The base of every error below."""


class InputError(ExportslimError, ValueError):
    """The program, file or option cannot be used. The message names the cause and the fix."""


class PassError(ExportslimError):
    """A bug in exportslim. The message names the pass and the node."""


class VerificationError(ExportslimError, AssertionError):
    """Two programs behave differently. The message names what differs."""
