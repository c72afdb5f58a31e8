"""How the library's errors, warnings and notes reach Python."""

import logging
import sys
import warnings
from types import FrameType


class Error(Exception):
    """Every refusal: what was found and where (`message`), and what to do next (`hint`).

    `kind` is one of bad_option, bad_input, bad_model, bad_file, unsupported, device, out_of_memory and internal.
    """

    __module__ = "anybatch"

    def __init__(self, message: str, hint: str = "", kind: str = "bad_input") -> None:
        super().__init__(message, hint, kind)
        self.message = message
        self.hint = hint
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.message}\n  hint: {self.hint}" if self.hint else self.message


def warn(message: str) -> None:
    """Warns at the line of the user's code that called into the package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def note(message: str) -> None:
    logging.getLogger("anybatch").info(message)
