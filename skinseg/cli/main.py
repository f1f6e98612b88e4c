"""The `skinseg` command group and the process entry point, with its SIGINT handler."""

import _thread
import gc
import io
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from itertools import pairwise, takewhile
from types import FrameType
from typing import Any

import click

from skinseg.cli import evaluate, experiment, export, models, segment
from skinseg.cli.console import ConsoleReporter
from skinseg.exceptions import SkinsegError, format_error, is_closed_pipe
from skinseg.parallel import configure_allocator
from skinseg.version import __version__

SIGINT_EXIT_STATUS = 128 + signal.SIGINT
# The exit status that shells report for a process terminated by SIGPIPE.
_CLOSED_PIPE_EXIT_STATUS = 141
# The time allowed for a clean shutdown after the first SIGINT, and after the second.
_SHUTDOWN_TIMEOUT_SECONDS = 20.0
_FORCED_SHUTDOWN_TIMEOUT_SECONDS = 2.0


class InterruptHandler:
    """The SIGINT handler. Only the first signal raises KeyboardInterrupt, since another would abort the cleanup."""

    def __init__(self) -> None:
        self.signal_count, self.is_finished, self._process_id = 0, False, os.getpid()

    def install_signal_handler(self) -> None:
        """Install this handler unless SIGINT is ignored, as in a shell's background jobs, or has a custom handler."""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self)

    def __call__(self, _signal: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # A forked worker that has not yet replaced this handler.
            return
        self.signal_count += 1
        if self.signal_count <= 2:
            # `threading` is avoided because the interrupted code may hold its locks.
            timeout = _SHUTDOWN_TIMEOUT_SECONDS if self.signal_count == 1 else _FORCED_SHUTDOWN_TIMEOUT_SECONDS
            _thread.start_new_thread(_exit_after_timeout, (timeout,))
        if self.signal_count == 1 and not self.is_finished:
            raise KeyboardInterrupt


def _exit_after_timeout(seconds: float) -> None:
    """Exit without cleanup after `seconds`. This is safe: writes are atomic, and workers exit with their parent."""
    time.sleep(seconds)
    os._exit(SIGINT_EXIT_STATUS)


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, args: Sequence[str] | None = None, *arguments: Any, **options: Any) -> Any:
        # On Windows Click would expand wildcards in every argument, including patterns such as --mask-pattern "*.png".
        if args is None and sys.platform == "win32":
            args = [os.path.expanduser(argument) for argument in sys.argv[1:]]
        return super().main(args, *arguments, **options)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command:
            _check_option_values(click.Context(command, ctx, name), arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (SkinsegError, OSError, MemoryError) as error:
            if is_closed_pipe(error):
                # The reader of stdout has exited, as `head` does. The flush at exit would fail again.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                ctx.exit(_CLOSED_PIPE_EXIT_STATUS)
            path = getattr(error, "filename", None)
            ConsoleReporter().report_warning(f"error: {f'{path}: ' if path else ''}{format_error(error)}")
            ctx.exit(1)


def _check_option_values(ctx: click.Context, arguments: Sequence[str]) -> None:
    """Raise UsageError if an option in `arguments` would consume the next option as its value."""
    options = [param for param in ctx.command.get_params(ctx) if isinstance(param, click.Option)]
    takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
    for flag, value in pairwise(takewhile("--".__ne__, arguments)):
        if takes_value.get(flag) and (value.startswith("--") or value[:2] in takes_value):
            raise click.UsageError(f"{flag} needs a value, but is followed by the option {value}", ctx)


@click.group(
    cls=_CommandGroup,
    commands=[
        segment.segment,
        models.models,
        export.export,
        experiment.run,
        experiment.split,
        experiment.train,
        experiment.tune,
        evaluate.evaluate,
        experiment.report,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Example: skinseg segment photos/ -o masks/",
)
@click.version_option(__version__)
def main() -> None:
    """Find human skin in images and video, and run skin-detection experiments."""
    for stream in (sys.stdout, sys.stderr):
        # Redirected on Windows, the default is a code page that cannot encode most file names.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    # Pillow warns about malformed metadata that does not affect the pixels.
    warnings.filterwarnings("ignore", module="PIL")
    configure_allocator()
    # Files are already processed in parallel, so library thread pools would only cost start-up time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")


def run() -> None:
    """Run the command line and exit. This changes the SIGINT handler and garbage collector of the process."""
    # Imports create many long-lived objects. With the default threshold, collection is 10% of a one-image run.
    gc.set_threshold(100_000)
    handler = InterruptHandler()
    try:
        handler.install_signal_handler()
        main()
    except BaseException:
        # Click, or a library, may have converted the interrupt to another exception.
        if handler.signal_count:
            sys.exit(SIGINT_EXIT_STATUS)
        raise
    finally:
        handler.is_finished = True
        gc.freeze()  # The interpreter's final collections then skip these objects.
