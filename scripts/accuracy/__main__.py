"""Print the accuracy tables of docs/models.md, from the measuring sets in DATA and, if it exists, ECU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

import skinseg
from scripts.accuracy import checks, mattes, model_comparison
from scripts.accuracy.sets import ECU_LISTS, HALVES, EvaluationDatasets, Pairs, read_ecu_list
from skinseg.parallel import map_in_threads


def measure_network(model: skinseg.Model, sets: EvaluationDatasets, ecu_pairs: Pairs) -> checks.Figures:
    """Return the accuracy metrics of `model` on `sets` and `ecu_pairs`."""
    measurements: list[Callable[[skinseg.Model, EvaluationDatasets], checks.Figures]] = [
        *([partial(checks.measure_ecu, pairs=ecu_pairs)] if ecu_pairs else []),
        checks.measure_close_ups,
        checks.measure_distant_people,
        checks.measure_portraits,
        mattes.measure_composites,
        checks.measure_exported_graph,
    ]
    return {
        name: value
        for figures in map_in_threads(lambda measure: measure(model, sets), measurements)
        for name, value in figures.items()
    }


def format_figure(name: str, value: float | None) -> str:
    """Format `value` of the metric `name`."""
    if value is None:
        return ""
    return f"{value:.3f}" if "F1" in name else f"{value:.2%}" if value < 0.01 else f"{value:.1%}"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("ecu", type=click.Path(path_type=Path))
@click.option("--model", "models", multiple=True, default=("network", "network-large"), help="For the first table.")
@click.option("--half", type=click.Choice(list(HALVES)), default="held-out", help="Of each set, for the first table.")
@click.option("--ecu-list", type=click.Choice(list(ECU_LISTS)), default="val", help="For the first table.")
def main(data: Path, ecu: Path, models: tuple[str, ...], half: str, ecu_list: str) -> None:
    """Print the accuracy of `models` on the datasets in `data` and `ecu`."""
    if not ecu.is_dir():
        click.echo(f"{ecu} is missing, so the rows on ECU and on faces are omitted", err=True)
    sets, ecu_pairs = EvaluationDatasets(data, half), read_ecu_list(ecu, ecu_list) if ecu.is_dir() else []
    columns = [measure_network(skinseg.load_model(model), sets, ecu_pairs) for model in models]
    model_comparison.print_header("Check", *(f"`{model}`" for model in models))
    for name in dict.fromkeys(name for column in columns for name in column):
        model_comparison.print_row(name, *(format_figure(name, column.get(name)) for column in columns))
    model_comparison.compare_models(data)


if __name__ == "__main__":
    main()
