"""The benchmarks of `segment` and of the Python API. Each adds one table to `report`."""

import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2

import skinseg
from scripts.benchmarks.inputs import BenchmarkInputs
from scripts.benchmarks.timing import (
    SKINSEG_EXECUTABLE,
    BenchmarkReport,
    Command,
    benchmark_calls,
    benchmark_commands,
    build_module_command,
    capture_output,
    measure_command,
)
from scripts.recipe import segment_by_colour_ranges
from skinseg._typing import Array
from skinseg.inference.request import OUTPUT_TYPES

SIZE_VGA = (640, 480)
SIZE_1080P = (1920, 1080)
SIZE_12MP = (4000, 3000)


def _create_image_loop(function: Callable[[Array], object], images: Sequence[Array]) -> Callable[[], None]:
    def process_images() -> None:
        for image in images:
            function(image)

    return process_images


def benchmark_api(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the times of `Model.segment` and the colour-range baseline at five image sizes."""
    report.start_table(
        "One photo in Python",
        "Milliseconds for `model.segment(image)` on one thread, without decoding.",
        *("Size", "The recipe", "`bayes`", "`paper`", "`network`", "`network` and its matte"),
    )
    cv2.setNumThreads(1)
    models = {name: skinseg.load_model(name) for name in ("bayes", "paper", "network")}
    for count, size in ((60, (400, 250)), (40, SIZE_VGA), (12, SIZE_1080P), (6, SIZE_12MP), (2, (8160, 6120))):
        images, label = inputs.load_images(count, size), f"{size[0] * size[1] / 1e6:.2g} MP"
        functions = {
            "recipe": _create_image_loop(
                segment_by_colour_ranges, [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in images]
            )
        }
        functions |= {name: _create_image_loop(model.segment, images) for name, model in models.items()}
        functions["matte"] = _create_image_loop(lambda image: models["network"].segment(image).matte_levels, images)
        times = benchmark_calls(functions, round_count=3)
        report.add_row(label, *(1000 * seconds / count for seconds in times.values()))
        report.check_minimum(
            2, f"colour models at {label} over the recipe", times["recipe"] / max(times["bayes"], times["paper"])
        )
        if size == SIZE_12MP:
            report.check_maximum(2, "a 12 MP matte over a mask", times["matte"] / times["network"])


def _measure_single_thread(inputs: BenchmarkInputs, directory: Path) -> tuple[float, float]:
    """Return the default model's median milliseconds per image of `directory`, in this checkout and in version 0.1."""
    commands = [
        build_module_command("benchmarks.single_thread", checkout, directory)
        for checkout in (Path.cwd(), inputs.extract_release())
    ]
    current_ms, release_ms = zip(
        *([float(capture_output(command)) for command in commands] for _ in range(3)), strict=True
    )
    return statistics.median(current_ms), statistics.median(release_ms)


def benchmark_subjects(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the network's time and that of version 0.1 on four types of image content."""
    report.start_table(
        "By subject",
        "Milliseconds per image on one thread, at the original image sizes.",
        "Images",
        "`network`",
        "In version 0.1",
    )
    directories = {
        "ECU validation": inputs.prepare_ecu_subset("val"),
        "No people": inputs.data_directory / "no-people-check",
        "One hand": inputs.data_directory / "hgr/Images",
        "Crowds and large portraits": inputs.data_directory / "hard",
    }
    times = {label: _measure_single_thread(inputs, directory) for label, directory in directories.items()}
    for label, milliseconds in times.items():
        report.add_row(label, *milliseconds)
    current_ms, release_ms = times["ECU validation"]
    report.check_minimum(1.2, "the network on ECU over version 0.1", release_ms / current_ms)


def _build_segment_command(source: Path, output_directory: Path, *options: object) -> Command:
    return [SKINSEG_EXECUTABLE, "segment", source, "-o", output_directory, *options]


def benchmark_batches(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the throughput of `skinseg segment`, the baseline, the I/O lower bound and version 0.1."""
    report.start_table(
        "A folder to masks",
        'Images per second, start-up included. "Files only" decodes them and writes precomputed masks, on all cores.',
        *("Images", "The recipe script", "Files only", "`bayes`", "`network`", "With `--faces`", "`network` in 0.1"),
    )
    output_directory, mask_directory = inputs.output_directory, inputs.work_directory / "ready"
    release_command = "env", "-C", inputs.extract_release(), sys.executable, "-m", "skinseg"
    for label, directory in (
        ("ECU validation", inputs.prepare_ecu_subset("val")),
        ("24 of 12 MP", inputs.prepare_image_directory(24, SIZE_12MP)),
    ):
        files = sorted(directory.iterdir())
        shutil.rmtree(mask_directory, ignore_errors=True)
        measure_command([SKINSEG_EXECUTABLE, "segment", *files[:4], "-o", mask_directory])
        commands = {
            "recipe": build_module_command("recipe", directory, output_directory),
            "lower_bound": build_module_command(
                "benchmarks.lower_bounds", "copy_images", directory, mask_directory, output_directory
            ),
            "bayes": _build_segment_command(directory, output_directory, "-m", "bayes"),
            "network": _build_segment_command(directory, output_directory),
            "faces": _build_segment_command(directory, output_directory, "--faces", output_directory / "faces.csv"),
            "released": [*release_command, "segment", directory, "-o", output_directory],
        }
        usages = benchmark_commands(commands, output_directory)
        report.add_row(label, *(len(files) / usage.seconds for usage in usages.values()))
        report.check_minimum(1.2, f"{label} over version 0.1", usages["released"].seconds / usages["network"].seconds)
        report.check_maximum(
            1.15, f"{label} with --faces over without", usages["faces"].seconds / usages["network"].seconds
        )


def benchmark_outputs(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the time and memory of each output type on 12 MP images."""
    report.start_table("Each output", "`network` on the 24 images of 12 MP.", "", *OUTPUT_TYPES)
    commands = {
        output_type: _build_segment_command(
            inputs.prepare_image_directory(24, SIZE_12MP), inputs.output_directory, "--output", output_type
        )
        for output_type in OUTPUT_TYPES
    }
    usages = benchmark_commands(commands, inputs.output_directory, round_count=1).values()
    report.add_row("Seconds", *(usage.seconds for usage in usages))
    report.add_row("Peak MB", *(usage.megabytes for usage in usages))
    report.check_maximum(500, "peak MB of a 12 MP batch", max(usage.megabytes for usage in usages))


def benchmark_start_up(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the command's start-up time and that of `import cv2`."""
    directory = inputs.prepare_image_directory(1, SIZE_VGA)
    commands: dict[str, Command] = {
        "`import cv2`": [sys.executable, "-c", "import cv2"],
        **{
            f"`{name}`": _build_segment_command(directory, inputs.output_directory, "-m", name)
            for name in ("bayes", "network")
        },
        "`--help`": [SKINSEG_EXECUTABLE, "--help"],
    }
    report.start_table("Starting", "Milliseconds for a new process; the models segment one 0.3 MP image.", *commands)
    usages = benchmark_commands(commands, inputs.output_directory, round_count=11)
    report.add_row(*(1000 * usage.seconds for usage in usages.values()))
    report.check_maximum(
        2.3, "a cold start over `import cv2`", usages["`network`"].seconds / usages["`import cv2`"].seconds
    )


def benchmark_video(inputs: BenchmarkInputs, report: BenchmarkReport) -> None:
    """Add to `report` the frame rate of `skinseg segment` and that of decoding and encoding alone."""
    frame_count, output_directory = 300, inputs.output_directory
    clip = inputs.prepare_video(frame_count, SIZE_1080P)
    report.start_table("Video", f"{frame_count} frames of 1080p H.264.", "Work", "Frames per second", "Peak MB")
    segment_command = SKINSEG_EXECUTABLE, "segment", clip
    commands: dict[str, Command] = {
        "Decoding only": build_module_command("benchmarks.lower_bounds", "copy_video", clip),
        "`bayes --stats`": [*segment_command, "-m", "bayes", "--stats", output_directory / "stats.csv"],
        "`network --stats`": [*segment_command, "--stats", output_directory / "stats.csv"],
        "`network --faces`": [*segment_command, "--faces", output_directory / "faces.csv"],
        "Decoding and encoding only": build_module_command(
            "benchmarks.lower_bounds", "copy_video", clip, inputs.work_directory / "copy.mp4"
        ),
        "`bayes` overlay": _build_segment_command(clip, output_directory, "-m", "bayes", "--output", "overlay"),
    }
    usages = benchmark_commands(commands, output_directory)
    for name, usage in usages.items():
        report.add_row(name, frame_count / usage.seconds, usage.megabytes)
    decoding_seconds, _, _, faces_seconds, transcoding_seconds, overlay_seconds = (
        usage.seconds for usage in usages.values()
    )
    report.check_maximum(3, "video with --faces over decoding", faces_seconds / decoding_seconds)
    report.check_maximum(1.3, "an overlay over decoding and encoding", overlay_seconds / transcoding_seconds)
