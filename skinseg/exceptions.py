"""Exceptions for expected failures, and the formatting of their messages."""

import errno
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class SkinsegError(Exception):
    """An expected failure, such as an invalid file or config. `str(error)` is the complete message for the user."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to a SkinsegError with the command that installs `extra`.

    `purpose` names the operation that requires the module, such as "reading video".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise SkinsegError(
            f'{purpose} needs {error.name}; in the skinseg checkout, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of a SkinsegError raised in the block with `subject`, such as a path or a config key."""
    try:
        yield
    except SkinsegError as error:
        raise SkinsegError(f"{subject}: {error}") from error


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `valid_names`, or all of them if none is close."""
    from difflib import get_close_matches

    choices = list(valid_names)
    matches = get_close_matches(name.lower(), choices, n=1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(choices)}"


def is_closed_pipe(error: BaseException) -> bool:
    """Return whether `error` is from a write to a pipe without a reader, which Windows reports as EINVAL."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def format_error(error: BaseException) -> str:
    """Return a single-line message for `error`. For an OSError it omits the errno and the file name."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, SkinsegError):
        return str(error)
    return " ".join(str(error).split()) or type(error).__name__


def format_examples(names: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
    """Join the first `limit` of `names`, followed by an ellipsis if there are more."""
    return separator.join([*names[:limit], *["..."] * (len(names) > limit)])
