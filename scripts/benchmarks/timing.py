"""Time and memory measurement. Compared programs run alternately, so that system load affects them equally."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

SKINSEG_EXECUTABLE = str(Path(sys.executable).with_name("skinseg"))
# A child process inherits its parent's peak RSS, so each command is launched from a minimal process.
_LAUNCHER_SOURCE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
"""
Command = Sequence[object]


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def build_module_command(name: str, *arguments: object) -> Command:
    """Return the command that runs the module `scripts.<name>` with `arguments`."""
    return [sys.executable, "-m", f"scripts.{name}", *arguments]


def capture_output(command: Command) -> str:
    """Run `command` and return its stdout. Raises SystemExit if it fails."""
    process = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{process.stderr}")
    return process.stdout


def measure_command(command: Command) -> ResourceUsage:
    """Run `command` and return its wall time and peak RSS. Raises SystemExit if it fails."""
    seconds, peak_rss = json.loads(capture_output([sys.executable, "-c", _LAUNCHER_SOURCE, *command]))
    return ResourceUsage(seconds, peak_rss / (1e6 if sys.platform == "darwin" else 1e3))


def benchmark_commands(
    commands: Mapping[str, Command], output_directory: Path, round_count: int = 3
) -> dict[str, ResourceUsage]:
    """Return the median time and highest peak RSS of each of `commands` over `round_count` runs.

    `output_directory` is deleted before every run.
    """
    usages: dict[str, list[ResourceUsage]] = {name: [] for name in commands}
    for _ in range(round_count):
        for name, command in commands.items():
            shutil.rmtree(output_directory, ignore_errors=True)
            usages[name].append(measure_command(command))
    return {
        name: ResourceUsage(
            statistics.median(usage.seconds for usage in samples), max(usage.megabytes for usage in samples)
        )
        for name, samples in usages.items()
    }


def benchmark_calls(functions: Mapping[str, Callable[[], object]], round_count: int = 7) -> dict[str, float]:
    """Return the median time, in seconds, of each of `functions` over `round_count` calls."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


class BenchmarkReport:
    """Prints results as Markdown tables, and collects the missed performance targets in `missed_targets`."""

    def __init__(self) -> None:
        self.missed_targets: list[str] = []

    def start_table(self, title: str, description: str, *header: str) -> None:
        """Print the heading `title`, the paragraph `description` and the column names `header`."""
        print(f"\n## {title}\n\n{description}\n")
        self.add_row(*header)
        print("|" + "---|" * len(header))

    def add_row(self, *cells: str | float) -> None:
        """Print `cells` as a table row. Numbers have two decimals below 1, one below 100, and otherwise none."""
        texts = (cell if isinstance(cell, str) else f"{cell:.{(cell < 1) + (cell < 100)}f}" for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)

    def check_minimum(self, limit: float, description: str, measured: float) -> None:
        """Record the target `description` as missed if `measured` is below `limit`."""
        if measured < limit:
            self.missed_targets.append(f"{description}: {measured:.2f}, below the minimum of {limit}")

    def check_maximum(self, limit: float, description: str, measured: float) -> None:
        """Record the target `description` as missed if `measured` is above `limit`."""
        if measured > limit:
            self.missed_targets.append(f"{description}: {measured:.2f}, above the maximum of {limit}")
