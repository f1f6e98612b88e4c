"""Terminal output of progress bars and warnings."""

import sys
from collections.abc import Iterable

import click

from skinseg.reporter import Item, Reporter
from skinseg.text_tables import escape_unprintable


class ConsoleReporter(Reporter):
    """A reporter that writes to stderr, with a progress bar only if stderr is a terminal."""

    def track_progress(self, items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
        if total < 2 or not sys.stderr.isatty():
            return items
        from tqdm import tqdm

        tqdm.monitor_interval = 0  # The monitor thread would make forking worker processes unsafe.
        return tqdm(items, label, total, leave=False, unit="")

    def report_warning(self, message: str) -> None:
        # On a terminal, erase the line of the progress bar, which tqdm then redraws below the message.
        click.echo("\r\x1b[K" * sys.stderr.isatty() + escape_unprintable(message), err=True)
