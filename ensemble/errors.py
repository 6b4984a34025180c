"""Expected errors. The CLI prints their message without a traceback."""

import re

# C0 and C1 controls except newline, line separators, bidirectional controls, and surrogates of undecodable file names.
_CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character except newline with its Python escape sequence. Idempotent."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class EnsembleError(Exception):
    """An operation failed, for example because of a full disk, a corrupt checkpoint or a locked run."""

    exit_code = 1

    def __str__(self) -> str:
        """Escape the message, which contains file names and reaches a terminal in Python tracebacks too."""
        return escape_control_characters(super().__str__())


class InputError(EnsembleError, ValueError):
    """An option or the data is invalid."""

    exit_code = 2


class DamagedCheckpoint(EnsembleError):
    """A checkpoint is missing, truncated or corrupt."""


class Diverged(EnsembleError):
    """A member's loss or weights became NaN or infinite."""


class Stopped(KeyboardInterrupt):
    """A signal interrupted training, after every member was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
