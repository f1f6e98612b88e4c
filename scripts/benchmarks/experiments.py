"""The benchmarks of the experiment and evaluation commands. Each adds one table to `report`."""

import shutil
from pathlib import Path

from scripts.benchmarks.inputs import BenchmarkInputs
from scripts.benchmarks.timing import (
    SKINSEG_EXECUTABLE,
    BenchmarkReport,
    Command,
    build_module_command,
    measure_command,
)

_HEADER = "Command", "Seconds", "Peak MB"


def _prepare_make_command(inputs: BenchmarkInputs, target: str) -> Command:
    """Delete the output directory, and return the command that builds the Make `target` into it."""
    shutil.rmtree(inputs.output_directory, ignore_errors=True)
    variables = f"DATA={inputs.data_directory}", f"ECU={inputs.ecu_directory}", f"BIN={Path(SKINSEG_EXECUTABLE).parent}"
    return ["make", target, *variables, f"ARGS=--set run_dir={inputs.output_directory}"]


def benchmark_paper(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the time and memory of `make paper-ccp` and of `scripts.literal_paper`."""
    report.start_table(
        "The paper's experiment",
        "All five stages on 300 images. The transcription (`scripts/literal_paper.py`) follows the paper pixel by "
        "pixel, without clean-up or report, and must produce the same confusion counts as skinseg.",
        *_HEADER,
    )
    skinseg_usage = measure_command(_prepare_make_command(inputs, "paper-ccp"))
    run_files = inputs.output_directory / "split.json", inputs.output_directory / "evaluation.json"
    literal_usage = measure_command(
        build_module_command(
            "benchmarks.lower_bounds", "run_reference_implementation", inputs.data_directory / "ccp", *run_files
        )
    )
    report.add_row("`make paper-ccp`", *skinseg_usage)
    report.add_row("The transcription", *literal_usage)
    report.check_minimum(
        10, "speed-up of the experiment over the transcription", literal_usage.seconds / skinseg_usage.seconds
    )


def benchmark_ecu(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the time and memory of `skinseg evaluate` and `make ecu-full` on ECU."""
    report.start_table("ECU", "Its 2,000 test images through `evaluate`, and every model on its full lists.", *_HEADER)
    options = "--images", inputs.prepare_ecu_subset("test"), "--masks", inputs.ecu_directory / "org/labels"
    for name in ("bayes", "network"):
        report.add_row(
            f"`skinseg evaluate -m {name}`", *measure_command([SKINSEG_EXECUTABLE, "evaluate", *options, "-m", name])
        )
    usage = measure_command(_prepare_make_command(inputs, "ecu-full"))
    report.add_row("`make ecu-full`", *usage)
    report.check_maximum(2000, "peak MB on ECU's full lists", usage.megabytes)
