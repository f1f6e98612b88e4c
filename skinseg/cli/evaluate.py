"""`skinseg evaluate`: runs an experiment's test stage, or scores models or predicted masks against labels."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from skinseg.cli import options
from skinseg.cli.console import ConsoleReporter
from skinseg.cli.experiment import overwrite_option, print_stage
from skinseg.datasets.label_spec import parse_ignore_spec, parse_label_spec
from skinseg.evaluation.arguments import check_arguments

_PATH_TYPE = click.Path(path_type=Path)


def _create_spec_option(
    name: str, default: str | None, help_text: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def validate_spec(raw_value: str) -> str:
        (parse_label_spec if default else parse_ignore_spec)(raw_value)
        return raw_value

    return click.option(name, type=validate_spec, default=default, metavar="SPEC", help=help_text)


@click.command(
    short_help="Score an experiment, a model or predicted masks against labels.",
    epilog="\b\nExamples:\n  skinseg evaluate configs/ccp.yaml\n"
    "  skinseg evaluate --images photos/ --masks labels/ -m network -m bayes --by-colour\n"
    "  skinseg evaluate --images photos/ --masks instances.json --skin face,neck --model paper\n"
    "  skinseg evaluate --predictions other-tool/ --masks labels/ --skin 10,13-17",
)
@click.argument("config", required=False)
@options.overrides_option
@click.option(
    "--masks",
    type=_PATH_TYPE,
    metavar="PATH",
    help="Read the ground truth from this directory of masks or labelme files, or from this COCO file.",
)
@click.option("--images", type=_PATH_TYPE, metavar="DIR", help="Run --model on the images in this directory.")
@click.option(
    "--model",
    "-m",
    multiple=True,
    metavar="M",
    help="Score this bundled model or FILE.npz[:NAME]. Repeat the option to compare models. The default is network.",
)
@click.option(
    "--predictions",
    type=_PATH_TYPE,
    metavar="PATH",
    help="Score these existing masks instead of running a model on --images.",
)
@_create_spec_option(
    "--skin",
    "auto",
    "Select the values that mean skin in --masks: auto (the default), white, black, non-black, non-white, "
    "label numbers (10,13-17), a colour ('#00ff00') or class names.",
)
@_create_spec_option(
    "--ignore", None, "Exclude pixels with these label numbers, colours or class names from the scores."
)
@_create_spec_option("--predicted-skin", "auto", "Select the values that mean skin in --predictions, as for --skin.")
@click.option(
    "--image-pattern",
    metavar="PATTERN",
    help="Select images by a pattern such as '*/raw/*'. Files are paired by the text that * matches.",
)
@click.option("--mask-pattern", metavar="PATTERN", help="Select masks by a pattern such as '*/ann/*'.")
@click.option(
    "--mask-orientation",
    type=click.Choice(["auto", "upright", "stored"]),
    default="auto",
    help="State whether the masks match the images with their EXIF orientation applied (upright) or not (stored).",
)
@click.option(
    "--groups",
    type=_PATH_TYPE,
    metavar="FILE.csv[:COLUMN]",
    help="Also score each group in this CSV file of file names and groups.",
)
@click.option("--by-folder", is_flag=True, help="Also score each subdirectory.")
@click.option(
    "--by-colour",
    "--by-color",
    is_flag=True,
    help="Also score each Monk swatch, which is measured on the labelled skin.",
)
@options.threshold_option
@options.detail_option
@options.max_megapixels_option
@click.option(
    "--json", "json_file", type=_PATH_TYPE, metavar="FILE", help="Also write all counts and scores to this file."
)
@overwrite_option
@click.pass_context
def evaluate(
    ctx: click.Context,
    /,
    config: str | None,
    overrides: Sequence[str],
    json_file: Path | None,
    overwrite: bool,
    **arguments: Any,
) -> None:
    """Score models or predicted masks against ground-truth labels.

    With CONFIG, this scores the experiment's models on its test images and writes evaluation.json. Without CONFIG, it
    compares --masks with the output of --model on --images, or with another tool's --predictions.
    """
    explicit_names = [name for name in arguments if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT]
    if config:
        if explicit_names:
            raise click.UsageError(f"{_format_option(explicit_names[0])} cannot be used with CONFIG; use --set")
        _evaluate_experiment(config, overrides, json_file, overwrite)
        return
    if overrides:
        raise click.UsageError("--set requires CONFIG")
    if {"images", "predictions"} <= set(explicit_names) and "by_colour" not in explicit_names:
        raise click.UsageError("give one of --images and --predictions; only --by-colour needs both")
    try:
        check_arguments(explicit_names, _format_option)
    except ValueError as error:
        raise click.UsageError(str(error) if explicit_names else f"give CONFIG, or {error}") from error

    from skinseg.evaluation import comparison

    models = arguments.pop("model") or None
    click.echo(
        comparison.evaluate(models, **arguments, json=json_file, overwrite=overwrite, reporter=ConsoleReporter())
    )


def _format_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _evaluate_experiment(config: str, overrides: Sequence[str], json_file: Path | None, overwrite: bool) -> None:
    from skinseg.evaluation.comparison import guard_scores_file, write_scores_file
    from skinseg.experiment.run_directory import STAGES
    from skinseg.experiment.runner import iterate_input_paths, open_experiment, run_stage

    with open_experiment(config, overrides, ConsoleReporter(), overwrite=overwrite) as experiment:
        if json_file:
            input_paths = [*map(experiment.run_directory.get_path, STAGES), *iterate_input_paths(experiment)]
            guard = guard_scores_file(json_file, input_paths, experiment.compute_source_digests("evaluate"), overwrite)
        run_stage(experiment, "evaluate")
        print_stage(experiment, "evaluate")
        if json_file:
            write_scores_file(json_file, experiment.run_directory.read_record("evaluate"), guard)
