"""The interface through which library code reports progress and warnings."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


class Reporter:
    """The base reporter, which discards progress and warnings."""

    def track_progress(self, items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
        """Return an iterable over `items` that reports progress out of `total` under `label`."""
        return items

    def report_warning(self, message: str) -> None:
        """Report a non-fatal problem described by `message`."""


class CollectingReporter(Reporter):
    """A reporter that appends each warning to `warnings`."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def report_warning(self, message: str) -> None:
        self.warnings.append(message)
