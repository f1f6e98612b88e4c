"""The report stage: writes the figures, the verdicts and one self-contained HTML page."""

import base64
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jinja2

from skinseg.core.visualisation import ERROR_COLOURS
from skinseg.datasets.label_spec import format_hex_colour
from skinseg.evaluation.aggregation import (
    RESAMPLE_COUNT,
    Interval,
    compute_interval,
    count_undefined_rates,
    get_per_image_counts,
)
from skinseg.evaluation.leakage import describe_leaks
from skinseg.experiment.context import Experiment
from skinseg.experiment.report import figures
from skinseg.experiment.report.analysis import (
    BootstrapResults,
    describe_best_space,
    evaluate_claims,
    find_shared_colours,
)
from skinseg.experiment.report.figures import render_gallery, render_median_example
from skinseg.experiment.splitting import describe_exclusions
from skinseg.models.histogram import BinnedSettings
from skinseg.models.loading import format_settings

_PAPER_FIGURE_FILES = [f"figure{number}.png" for number in range(1, 7)]


class RenderedFigure(NamedTuple):
    file_name: str
    caption: str
    png: bytes
    is_wide: bool = False


def run_report_stage(experiment: Experiment) -> None:
    """Write the figures, `index.html` and `report.json` of `experiment`.

    Raises SkinsegError, before writing any figure or the page, if one of them may not be replaced.
    """
    files, registry, subset = experiment.run_directory, experiment.models, experiment.get_subset("test")
    evaluation = files.read_record("evaluate")
    results = BootstrapResults(evaluation, files.read_record("tune")["models"])
    main_model = evaluation.get("main") or results.select_best_on_validation(list(results.tuned))
    single_models = results.single_space_models
    best_model = registry.load_tuned_model(results.select_best_on_validation(single_models)) if single_models else None
    # Matplotlib uses one core, so the test images are scanned concurrently in a second thread.
    with ThreadPoolExecutor(1) as executor:
        overlap_future = executor.submit(find_shared_colours, best_model, subset) if best_model else None
        rendered_figures = [
            *_render_comparison_figures(results),
            *_render_paper_figures(experiment, results, results.no_hsv_model or main_model),
        ]
    claims = evaluate_claims(results, overlap_future.result() if overlap_future else None)
    answer = describe_best_space(results)
    page = _render_page(
        config=experiment.config,
        is_seeded=files.is_generated("split") and not experiment.config.split.list_files,
        sizes={name: len(pairs) for name, pairs in experiment.subsets.items()},
        exclusions=describe_exclusions(experiment.exclusions) if experiment.exclusions else "",
        leaks=describe_leaks(evaluation),
        results=results,
        claims=claims,
        answer=answer,
        figures=rendered_figures,
        main_model=main_model,
        examples=render_gallery(
            registry.get_entry(main_model, subset.names).predictor,
            subset,
            get_per_image_counts(results.scores[main_model]),
        ),
    )
    contents = {figure.file_name: figure.png for figure in rendered_figures} | {"index.html": page}
    directory, guard = files.get_path("report").parent, files.get_guard("report")
    for name in contents:
        guard.check_path(directory / name)
    for name, content in contents.items():
        guard.write_file(directory / name, content)
    for name in set(_PAPER_FIGURE_FILES) - set(contents):
        guard.remove_file(directory / name)
    verdicts = [claim._asdict() | {"checks": [check._asdict() for check in claim.checks]} for claim in claims]
    experiment.write_record("report", {"answer": answer, "claims": verdicts, "files": list(contents)})


def _render_comparison_figures(results: BootstrapResults) -> Iterator[RenderedFigure]:
    yield RenderedFigure(
        "models.png", "F1 of every model's raw masks, with 95% intervals.", figures.plot_all_models(results)
    )
    yield RenderedFigure(
        "roc.png", "ROC curves on the test images. A dot marks each operating point.", figures.plot_roc(results)
    )


def _render_paper_figures(
    experiment: Experiment, results: BootstrapResults, example_model: str
) -> Iterator[RenderedFigure]:
    """Yield those of the paper's six figures that the run has models for. Figure 6 uses `example_model`."""
    tune_artifact, subset = experiment.run_directory.open_artifact("tune"), experiment.get_subset("test")
    settings = {name: experiment.config.trainable_models[name] for name in results.single_space_models}
    spaces = {name: entry.colour_space for name, entry in settings.items() if isinstance(entry, BinnedSettings)}
    axes_by_model = {name: space.axes for name, space in spaces.items() if len(space.axes) == 2}
    if axes_by_model:
        name = results.model_by_space.get("rg", next(iter(axes_by_model)))
        histogram = tune_artifact.read_array(f"{name}/histogram")
        yield RenderedFigure(
            "figure1.png",
            f"Figure 1. The {name} histogram as a mesh, around its peak.",
            figures.plot_histogram_surface(histogram, axes_by_model[name]),
        )
        yield RenderedFigure(
            "figure2.png",
            f"Figure 2. The {name} histogram as a heat map.",
            figures.plot_heat_map(histogram, axes_by_model[name]),
        )
        matrices = {
            name: (tune_artifact.read_array(f"{name}/classifier"), axes) for name, axes in axes_by_model.items()
        }
        yield RenderedFigure(
            "figure3.png", "Figure 3. The classifiers; white is skin.", figures.plot_classifiers(matrices), is_wide=True
        )
    for number, model_group, names in (
        (4, "single-space", results.single_space_models),
        (5, "hybrid", results.hybrids),
    ):
        if names:
            caption = f"Figure {number}. Error rates of the {model_group} classifiers, with 95% intervals."
            yield RenderedFigure(f"figure{number}.png", caption, figures.plot_error_bars(results, names))
    predictor, scores = (
        experiment.models.get_entry(example_model, subset.names).predictor,
        results.scores[example_model],
    )
    image_name, png = render_median_example(predictor, subset, get_per_image_counts(scores.get("cleaned", scores)))
    panels = "image, raw mask and cleaned mask" if "cleaned" in scores else "image and mask"
    prefix = "Figure 6. " if results.single_space_models else ""
    caption = f"{prefix}{image_name}, which has the median error of {example_model}: {panels}."
    yield RenderedFigure("figure6.png", caption, png, is_wide=True)


def _render_page(**content: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "encode_base64": lambda data: base64.b64encode(data).decode(),
        "compute_interval": compute_interval,
        "format_interval": _format_interval,
        "format_settings": format_settings,
        "count_undefined_rates": count_undefined_rates,
        "format_hex_colour": format_hex_colour,
    }
    page = environment.get_template("page.html").render(
        content, resample_count=RESAMPLE_COUNT, error_colours=ERROR_COLOURS
    )
    return page.encode(errors="backslashreplace")


def _format_interval(interval: Interval | None) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(*interval) if interval else "undefined"
