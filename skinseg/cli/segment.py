"""`skinseg segment`: validates the arguments and runs a batch."""

import glob
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import combinations
from typing import TYPE_CHECKING, Any

import click

from skinseg.cli import options
from skinseg.cli.console import ConsoleReporter
from skinseg.core.options import OPTION_RANGES, PARTS, Box, Options
from skinseg.exceptions import suggest_name
from skinseg.inference.request import OUTPUT_TYPES, STDIO_PATH, BatchRequest

if TYPE_CHECKING:
    from skinseg.models.model import Model

# An -o path with one of these extensions is a file. Unsupported formats are listed so that they are rejected.
_FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".mp4", ".avi", ".bmp", ".gif", ".mkv", ".mov", ".tif", ".tiff", ".webp")
_FEATHER_TYPES_TEXT = " or ".join(
    output_type for output_type, output in OUTPUT_TYPES.items() if output.supports_feather
)


def _parse_box(_ctx: click.Context, _param: click.Parameter, text: str | None) -> Box | None:
    try:
        return None if text is None else Options(box=tuple(map(int, text.split(",")))).box  # type: ignore[arg-type]
    except ValueError:
        raise click.BadParameter(f"'{text}' is not X,Y,W,H in integer pixels, such as 100,50,640,480") from None


@click.command(
    epilog="\b\nThe output types and their file names for a.jpg are:\n"
    + "".join(
        f"  {output_type:9}{'a' + output.suffix:15}{output.description}\n"
        for output_type, output in OUTPUT_TYPES.items()
    )
    + "\n\b\nExamples:\n  skinseg segment photos/ -o masks/\n"
    "  skinseg segment a.jpg clip.mp4 -o out/ --output mask,overlay\n"
    "  skinseg segment clip.mp4 --faces pulse.csv\n"
    "  skinseg segment - -o - < a.jpg > mask.png"
)
@click.argument("inputs", metavar="INPUT...", nargs=-1)
@click.option(
    "--files-from", metavar="FILE", help="Also read input paths from this file, which has one path on each line."
)
@click.option(
    "-o",
    "--out-dir",
    "output_path",
    metavar="DIR",
    help="Write the outputs to this directory, mirroring the input tree. "
    "For one output of one input, this can also be a file or - (stdout).",
)
@options.model_option
@click.option(
    "--output",
    multiple=True,
    metavar="TYPES",
    help=f"Write these comma-separated output types ({', '.join(OUTPUT_TYPES)}), or none. The default is mask.",
)
@options.threshold_option
@click.option(
    "--cleanup/--no-cleanup",
    help="Apply the model's tuned opening, closing and small-region removal. This is off by default.",
)
@options.detail_option
@click.option(
    "--part",
    type=click.Choice(PARTS, False),
    default="all",
    help="Keep only the skin of this part. The default is all.",
)
@click.option(
    "--box",
    metavar="X,Y,W,H",
    callback=_parse_box,
    help="Segment only this region, given in pixels from the top left corner.",
)
@click.option(
    "--grow",
    type=options.FiniteFloatRange(*OPTION_RANGES["grow"]),
    default=0.0,
    metavar="FRACTION",
    help="Dilate the mask by this fraction of the image size, such as 0.01. A negative value erodes it.",
)
@click.option(
    "--feather",
    type=options.FiniteFloatRange(*OPTION_RANGES["feather"]),
    default=0.0,
    metavar="FRACTION",
    help=f"Fade the edge of a {_FEATHER_TYPES_TEXT} inward over this fraction of the image size.",
)
@click.option("--smooth", is_flag=True, help="Smooth the masks of a video over time to reduce flicker.")
@click.option(
    "--fps",
    type=options.FiniteFloatRange(0.001, 100_000),
    metavar="RATE",
    help="Read each input directory as a video of numbered images with this frame rate.",
)
@click.option(
    "--stats", metavar="FILE.csv", help="Write the amount and colour of skin in each image or frame to this file."
)
@click.option(
    "--faces",
    metavar="FILE.csv",
    help="Write the ID, bounding box and colour of each face to this file, and mark the faces in overlays.",
)
@click.option("--coco", metavar="FILE.json", help="Write the masks to this file as COCO annotations.")
@click.option(
    "--overwrite",
    is_flag=True,
    help="Also replace outputs that were edited, or were computed from different or modified inputs.",
)
@options.max_megapixels_option
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1),
    metavar="N",
    help="Process this many files in parallel. The default is the number of cores.",
)
@click.option(
    "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address, which must share the file system."
)
@click.pass_context
def segment(ctx: click.Context, /, **params: Any) -> None:
    """Find the skin in images, videos and directories.

    A rerun computes only the files and rows that are missing or out of date. An INPUT of - reads an image or a video
    stream from stdin. A path of - for --stats, --faces or --coco writes that table to stdout.
    """
    request = _create_request(params)
    inputs = _collect_inputs(params["inputs"], request.list_file)
    _check_destinations(inputs, request)
    if STDIO_PATH in inputs and (len(inputs) > 1 or params["scheduler"]):
        raise click.UsageError("- (stdin) must be the only input, and cannot be used with --scheduler")
    if STDIO_PATH in inputs and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError("the input - requires an image or a video to be piped to stdin")
    if request.fps and not any(map(os.path.isdir, inputs)):
        raise click.UsageError("--fps requires a directory of frames; a video file has its own frame rate")

    model = _load_model_during_import(params["model"], "skinseg.inference.batch")
    from skinseg.inference.batch import StandardStreams, run_batch
    from skinseg.models.model_files import find_model

    other_inputs: list[str | int] = [find_model(params["model"])[0].path, *filter(None, [request.list_file])]
    if STDIO_PATH in (*inputs, request.list_file):
        with suppress(OSError):  # stdin may be redirected from a file, which must not be overwritten.
            other_inputs.append(sys.stdin.fileno())

    to_stdout = STDIO_PATH in (request.output_path, *request.table_paths.values())
    # Use the raw stream, since Python cannot exit while a thread is blocked on buffered stdin.
    stdin = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if STDIO_PATH in inputs else None
    streams = StandardStreams(stdin, sys.stdout.buffer if to_stdout else None)
    jobs, scheduler = params["jobs"], params["scheduler"]
    status_counts = run_batch(
        inputs, streams, model, request, ConsoleReporter(), other_inputs=other_inputs, jobs=jobs, scheduler=scheduler
    )
    if not (to_stdout and status_counts.total() == 1):
        summary = ", ".join(f"{status_counts[status]} {status}" for status in ("segmented", "up to date", "failed"))
        click.echo(summary, err=to_stdout)
    ctx.exit(1 if status_counts["failed"] or status_counts["table errors"] else 0)


def _collect_inputs(arguments: Sequence[str], list_file: str | None) -> list[str]:
    if not (arguments or list_file):
        raise click.UsageError("give an INPUT, or a list of them with --files-from FILE")
    inputs = []
    for argument in arguments:
        if argument.lower().endswith(".txt") and os.path.isfile(argument):
            raise click.UsageError(f"{argument} is a text file; for a list of inputs, use --files-from {argument}")
        # Windows shells do not expand wildcards.
        is_pattern = sys.platform == "win32" and not os.path.lexists(argument)
        inputs += (is_pattern and sorted(glob.glob(argument, recursive=True))) or [argument]
    if list_file:
        from skinseg.inference.inputs import read_input_list

        inputs += [os.path.join(os.curdir, path) if path == STDIO_PATH else path for path in read_input_list(list_file)]
    return inputs


def _load_model_during_import(model: str | None, module: str) -> "Model":
    """Load and return `model` on a thread while `module` is imported.

    Creating the ONNX Runtime session is a sixth of a one-image run and releases the GIL, so it starts before OpenCV is
    imported.
    """
    from concurrent.futures import ThreadPoolExecutor

    from skinseg.models.model_files import find_model

    with ThreadPoolExecutor(1) as executor:
        if model in (None, "network"):
            from skinseg.models.network.runtime import load_graph

            executor.submit(load_graph, find_model(model)[0].read_array("network/onnx").tobytes())
        from skinseg.models.loading import load_model

        model_future = executor.submit(load_model, model)
        import_module(module)
        return model_future.result()


def _create_request(params: dict[str, Any]) -> BatchRequest:
    output_path, stats, faces, coco = (
        _resolve_stdout(params[name]) for name in ("output_path", "stats", "faces", "coco")
    )
    output_types = _parse_output_types(params["output"] or ["mask" if output_path else "none"])
    if (output_types and not output_path) or not (output_types or stats or faces or coco):
        raise click.UsageError(
            "give -o DIR; it can be omitted only if the outputs are --stats, --faces or --coco tables"
        )
    if params["feather"] and not any(OUTPUT_TYPES[output_type].supports_feather for output_type in output_types):
        raise click.UsageError(f"--feather requires --output {_FEATHER_TYPES_TEXT}; a mask has no soft edge")
    is_single_file = output_path == STDIO_PATH or bool(
        output_path and output_path.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(output_path)
    )
    return BatchRequest(
        options=Options(**{name: params[name] for name in Options.__dataclass_fields__}),
        output_types=output_types,
        output_path=output_path,
        is_single_file=is_single_file,
        stats_path=stats,
        faces_path=faces,
        coco_path=coco,
        smooth=params["smooth"],
        fps=params["fps"],
        overwrite=params["overwrite"],
        max_megapixels=params["max_megapixels"],
        list_file=params["files_from"],
    )


def _parse_output_types(raw_values: Sequence[str]) -> tuple[str, ...]:
    output_types = list(dict.fromkeys(",".join(raw_values).lower().replace(",", " ").split()))
    for output_type in output_types:
        if output_type not in OUTPUT_TYPES and output_types != ["none"]:
            raise click.BadParameter(
                f"unknown output type '{output_type}'; {suggest_name(output_type, OUTPUT_TYPES)}", param_hint="--output"
            )
    return tuple(output_type for output_type in output_types if output_type != "none")


def _resolve_stdout(path: str | None) -> str | None:
    """Return `STDIO_PATH` if `path` is another name of stdout, such as /dev/stdout, and otherwise `path`."""
    from skinseg.io.filesystem import get_file_id

    with suppress(OSError, ValueError, AttributeError):
        if path and path != os.devnull and get_file_id(path) == get_file_id(sys.stdout.fileno()):
            return STDIO_PATH
    return path


def _check_destinations(inputs: Sequence[str], request: BatchRequest) -> None:
    output_path = request.output_path
    paths = {f"--{table_type}": path for table_type, path in request.table_paths.items()}
    if output_path:
        paths["-o"] = output_path
    for (flag, path), (other_flag, other_path) in combinations(paths.items(), 2):
        if path.lower() != os.devnull and os.path.realpath(path).casefold() == os.path.realpath(other_path).casefold():
            raise click.UsageError(f"{flag} and {other_flag} must be different paths; both resolve to {path}")
    if not (request.is_single_file and output_path):
        return
    to_stdout = output_path == STDIO_PATH
    if len(inputs) > 1 or len(request.output_types) != 1 or (os.path.isdir(inputs[0]) and not request.fps):
        hint = "give -o DIR" if to_stdout else f"for a directory of that name, use {output_path}{os.sep}"
        raise click.UsageError(f"-o {output_path} takes one output of one input; {hint}")
    output_type = request.output_types[0]
    suffixes = (".png", ".jpg", ".jpeg", ".mp4") if OUTPUT_TYPES[output_type].is_lossy else (".png",)
    if to_stdout and sys.stdout.isatty():
        raise click.UsageError("image data cannot be written to a terminal; add > FILE, or give -o FILE")
    if not to_stdout and not output_path.lower().endswith(suffixes):
        raise click.UsageError(f"-o {output_path}: the {output_type} requires {' or '.join(suffixes)}; see --output")
