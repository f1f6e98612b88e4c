"""Print docs/benchmarks.md. PARTS selects the benchmarks to run. The exit status is 1 if a target is missed."""

import compileall
import platform
import sys
from pathlib import Path

import click
import cv2

from scripts.benchmarks import experiments, inference
from scripts.benchmarks.inputs import BenchmarkInputs
from scripts.benchmarks.timing import BenchmarkReport
from skinseg.parallel import get_core_count

_IMAGE_BENCHMARKS = (
    inference.benchmark_api,
    inference.benchmark_subjects,
    inference.benchmark_batches,
    inference.benchmark_outputs,
    inference.benchmark_start_up,
)
BENCHMARKS = {
    benchmark.__name__.removeprefix("benchmark_"): benchmark
    for benchmark in (
        *_IMAGE_BENCHMARKS,
        inference.benchmark_video,
        experiments.benchmark_paper,
        experiments.benchmark_ecu,
    )
}
INTRODUCTION = """# Benchmarks

This page is the output of `make bench DATA=DIR ECU=DIR` ([the data](model-card.md#the-data-directory)), on {cores}
{processor} cores with Python {python} and OpenCV {opencv}. The compared programs run alternately, so the ratios
within a table are more reliable than its absolute times. Peak memory is that of the largest process.

"The recipe" is the pair of HSV and YCrCb ranges that tutorials give for skin, and "the recipe script" is a loop of
`imread`, the recipe and `imwrite` (`scripts/recipe.py`). Images listed by size are resized COCO images, with noise
added to the large ones. The network's time depends on the image, because it runs additional inference passes on small
skin regions and large faces."""


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("ecu", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--work", type=click.Path(path_type=Path), default="runs/bench", help="Cache of generated inputs.")
def main(data: Path, ecu: Path, parts: tuple[str, ...], work: Path) -> None:
    """Run the benchmarks `parts` on the datasets in `data` and `ecu`."""
    versions = {"python": platform.python_version(), "opencv": cv2.__version__}
    print(INTRODUCTION.format(cores=get_core_count(), processor=platform.machine(), **versions))
    # Precompile, as pip does on installation, so that start-up times exclude bytecode compilation.
    compileall.compile_dir("skinseg", quiet=1)
    report, inputs = BenchmarkReport(), BenchmarkInputs(data.resolve(), ecu.resolve(), work.resolve())
    for name in parts or BENCHMARKS:
        BENCHMARKS[name](inputs, report)
    sys.exit("\n".join(f"missed: {target}" for target in report.missed_targets) or 0)


if __name__ == "__main__":
    main()
