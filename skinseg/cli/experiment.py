"""The commands that run an experiment's stages and print their results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from skinseg.cli import options
from skinseg.cli.console import ConsoleReporter
from skinseg.text_tables import escape_unprintable, format_table

if TYPE_CHECKING:
    from skinseg.experiment.context import Experiment


def _print_split(record: dict[str, Any]) -> None:
    if summary := record.get("summary"):
        click.echo(
            f"{summary['pairs']} pairs found ({summary['photos_without_mask']} images without a mask, "
            f"{summary['masks_without_photo']} masks without a photo)"
        )
        click.echo(escape_unprintable(f"encoding: {summary['encoding']}; skin share: {summary['skin_share']:.1%}"))
    click.echo(", ".join(f"{len(record[name])} {name}" for name in ("train", "validation", "test")))


def _print_tuning(record: dict[str, Any]) -> None:
    from skinseg.models.loading import format_settings

    loss_heading = "validation " + ("1 - F1" if record["config"]["objective"] == "f1" else "FP + FN")
    rows = [
        [name, format_settings(entry["values"]), f"{entry['validation_loss']:.4f}"]
        for name, entry in record["models"].items()
    ]
    if rows:
        click.echo(format_table(["model", "tuned values", loss_heading], rows, text_column_count=2))
    for name, entry in record["models"].items():
        for warning in entry["notes"]:
            click.echo(f"{name}: {warning}")


def _print_scores(record: dict[str, Any]) -> None:
    from skinseg.evaluation.results import format_scores

    click.echo(format_scores(record))


def _print_verdicts(record: dict[str, Any]) -> None:
    if not any(claim["checks"] for claim in record["claims"]):
        return
    rows = [[claim["verdict"], f"{number}. {claim['text']}"] for number, claim in enumerate(record["claims"], 1)]
    click.echo(format_table(["verdict", "the paper's claim"], rows, text_column_count=2))
    for number, claim in enumerate(record["claims"], 1):
        if not claim["checks"]:
            click.echo(f"Claim {number}. {claim['remark']}")
    click.echo(f"Is one colour space best? {record['answer']}")


_STAGE_PRINTERS = {"split": _print_split, "tune": _print_tuning, "evaluate": _print_scores, "report": _print_verdicts}
overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace files that were edited, were not written by skinseg, or were computed from other data.",
)


def print_stage(experiment: "Experiment", stage: str) -> None:
    """Print the results of the completed `stage` of `experiment`, and the path of its file."""
    if stage in _STAGE_PRINTERS:
        _STAGE_PRINTERS[stage](experiment.run_directory.read_record(stage))
    path = experiment.run_directory.get_path(stage)
    click.echo(escape_unprintable(f"{stage}: {path.with_name('index.html') if stage == 'report' else path}"))


def _create_stage_command(name: str, summary: str) -> click.Command:
    @click.command(
        name, help=summary, short_help=summary, epilog=f"Example: skinseg {name} configs/ccp.yaml --set split.seed=1"
    )
    @click.argument("config")
    @options.overrides_option
    @overwrite_option
    def run_command(config: str, overrides: Sequence[str], overwrite: bool) -> None:
        from skinseg.experiment.runner import open_experiment, run_all, run_stage

        with open_experiment(config, overrides, ConsoleReporter(), overwrite=overwrite) as experiment:
            if name == "run":
                for stage in run_all(experiment):
                    print_stage(experiment, stage)
                    click.echo()
            else:
                run_stage(experiment, name)
                print_stage(experiment, name)

    return run_command


run = _create_stage_command("run", "Run all five stages of an experiment, skipping those that are up to date.")
split = _create_stage_command("split", "Pair images with masks, assign them to subsets and write split.json.")
train = _create_stage_command("train", "Fit the models to the training images and write trained.npz.")
tune = _create_stage_command("tune", "Tune settings and thresholds on the validation images and write tuned.npz.")
report = _create_stage_command("report", "Check the paper's claims, and write figures and an HTML page to report/.")
