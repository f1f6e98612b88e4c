"""The report's images: plots, and test images that show a model's best, median and worst results."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from skinseg._typing import Array
from skinseg.core.geometry import limit_image_size
from skinseg.core.image import normalise_image
from skinseg.core.metrics import compute_counts_by_threshold, compute_rates
from skinseg.core.visualisation import render_binary_mask, render_error_map
from skinseg.evaluation.aggregation import compute_error_fractions, compute_interval
from skinseg.evaluation.scoring import Predictor
from skinseg.experiment.report.analysis import BootstrapResults
from skinseg.io.image.encoding import encode_jpeg, encode_png
from skinseg.models.fitting import Subset

_MESH_LINE_COUNT = 48
_MAX_EXAMPLE_SIZE = 520  # Pixels.
_RATE_STYLES = {"fn_rate": ("false dismissal (FN)", "#56b4e9"), "fp_rate": ("false detection (FP)", "#d55e00")}


def _encode_figure(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def _create_figure(width: float, height: float, **margins: float) -> Figure:
    """Return a figure of `width` by `height` inches. `margins` are fixed because automatic layout renders twice."""
    figure = Figure((width, height))
    figure.subplots_adjust(**({"left": 0.1, "right": 0.97, "bottom": 0.12, "top": 0.95} | margins))
    return figure


def _find_peak_region(histogram: Array) -> tuple[slice, ...]:
    """Return slices around the bins above 0.5% of the maximum of `histogram`, since skin occupies few bins."""
    visible = np.argwhere(histogram > histogram.max() / 200)
    low, high = visible.min(axis=0), visible.max(axis=0) + 1
    margin = (high - low) // 6 + 1
    return tuple(map(slice, np.maximum(low - margin, 0), high + margin))


# Matplotlib projects the uninitialised padding of its polygon arrays, which can overflow.
@np.errstate(over="ignore", invalid="ignore")
def plot_histogram_surface(histogram: Array, axis_names: Sequence[str]) -> bytes:
    """Return a PNG of the 2-D `histogram` as a surface around its peak, with the axes labelled `axis_names`."""
    figure = _create_figure(6.4, 4.8, left=0, right=0.95, bottom=0.04, top=1)
    axes: Any = figure.add_subplot(projection="3d")
    region, centres = _find_peak_region(histogram), (np.arange(len(histogram)) + 0.5) / len(histogram)
    x, y = np.meshgrid(centres[region[0]], centres[region[1]], indexing="ij")
    axes.plot_surface(
        x,
        y,
        histogram[region],
        rcount=_MESH_LINE_COUNT,
        ccount=_MESH_LINE_COUNT,
        cmap="viridis",
        edgecolor="#0004",
        linewidth=0.2,
    )
    axes.set(xlabel=axis_names[0], ylabel=axis_names[1], zlabel="histogram")
    axes.locator_params(nbins=5)
    return _encode_figure(figure)


def plot_heat_map(histogram: Array, axis_names: Sequence[str]) -> bytes:
    """Return a PNG of the 2-D `histogram` as a heat map, with the axes labelled `axis_names`."""
    figure = _create_figure(6.4, 4.8)
    axes = figure.add_subplot(xlabel=axis_names[0], ylabel=axis_names[1])
    figure.colorbar(
        axes.imshow(histogram.T, origin="lower", extent=(0, 1, 0, 1), interpolation="nearest"), label="histogram"
    )
    return _encode_figure(figure)


def plot_classifiers(matrices: Mapping[str, tuple[Array, Sequence[str]]]) -> bytes:
    """Return a PNG with one panel for each model in `matrices`: its binary 2-D classifier and its axis names."""
    width = 2.4 * len(matrices)
    figure = _create_figure(width, 2.7, left=0.55 / width, right=1 - 0.15 / width, bottom=0.17, top=0.89, wspace=0.32)
    for index, (name, (matrix, axis_names)) in enumerate(matrices.items(), 1):
        axes = figure.add_subplot(
            1, len(matrices), index, xlabel=axis_names[0], xticks=[0, 0.5, 1], yticks=[0, 1], title=name
        )
        axes.set_ylabel(axis_names[1], labelpad=0)
        axes.imshow(matrix.T, origin="lower", extent=(0, 1, 0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    return _encode_figure(figure)


def _compute_error_bars(statistics: Sequence[Array]) -> tuple[Array, list[list[float]]]:
    values, low, high = np.array([compute_interval(statistic) or (np.nan,) * 3 for statistic in statistics]).T
    # Matplotlib 3.10 treats the one-element arrays of a single bar as scalars, so the errors are lists.
    return values, np.maximum([values - low, high - values], 0).tolist()


def plot_error_bars(results: BootstrapResults, names: Sequence[str]) -> bytes:
    """Return a PNG bar chart of the FN and FP rates in `results` of the models `names`, with 95% intervals."""
    figure = _create_figure(6.4, 4.0)
    axes = figure.add_subplot(ylabel="rate on the test images")
    for offset, (rate, (label, colour)) in zip((-0.2, 0.2), _RATE_STYLES.items(), strict=True):
        values, errors = _compute_error_bars([results.raw[name][rate] for name in names])
        axes.bar(np.arange(len(names)) + offset, values, 0.38, yerr=errors, capsize=3, color=colour, label=label)
    axes.set_xticks(range(len(names)), names)
    axes.margins(y=0.18)
    axes.legend(ncols=2, loc="upper center", frameon=False)
    return _encode_figure(figure)


def plot_all_models(results: BootstrapResults) -> bytes:
    """Return a PNG of each model's pooled and per-image mean F1 in `results`, and of the published values."""
    names, published = list(results.scores), results.published
    labels = [textwrap.fill(name, 32) for name in (*names, *(f"{name}, published" for name in published))]
    lines = [label.splitlines() for label in labels]
    height = 1.1 + (0.09 + 0.16 * max(map(len, lines))) * len(labels)
    left = 0.25 + 0.09 * max(len(line) for label_lines in lines for line in label_lines)
    figure = _create_figure(7.6, height, left=left / 7.6, bottom=0.5 / height, top=1 - 0.4 / height)
    axes = figure.add_subplot(xlabel="F1 on the test images", ylim=(len(labels) - 0.5, -0.5))
    series = {"pooled": {name: rates["f1"] for name, rates in results.raw.items()}, "per-image mean": results.mean_f1}
    for offset, (_, colour), (label, statistics) in zip(
        (-0.15, 0.15), _RATE_STYLES.values(), series.items(), strict=True
    ):
        values, errors = _compute_error_bars([statistics[name] for name in names])
        rows = np.arange(len(names)) + offset
        axes.errorbar(values, rows, xerr=errors, fmt="o", markersize=4, color=colour, label=label)
    axes.plot(list(published.values()), range(len(names), len(labels)), "D", markersize=4, color=colour)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, borderpad=0)
    return _encode_figure(figure)


def plot_roc(results: BootstrapResults) -> bytes:
    """Return a PNG of each model's ROC curve and operating point in `results`."""
    figure = _create_figure(7.6, 4.8, right=0.78)
    axes = figure.add_subplot(xlabel="false detection rate", ylabel="recall (1 - FN)", xlim=(0, 0.5), ylim=(0.5, 1))
    palette, curves = colormaps["tab20"], []
    for index, (name, entry) in enumerate(results.scores.items()):
        curve = compute_rates(
            compute_counts_by_threshold(*(np.array([0, *entry["levels"][label]]) for label in ("skin", "non_skin")))
        )
        style: dict[str, Any] = {
            "color": palette((2 * index + index // 10) % 20),
            "linestyle": "--" if name in results.hybrids else "-",
        }
        curves += axes.plot(curve["fp_rate"], 1 - curve["fn_rate"], linewidth=1.2, **style)
        fp_rate, recall = results.raw[name]["fp_rate"][0], 1 - results.raw[name]["fn_rate"][0]
        axes.plot(fp_rate, recall, marker="o", markersize=4, clip_on=False, **style)
        if fp_rate > axes.get_xlim()[1] or recall < axes.get_ylim()[0]:
            axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid(alpha=0.3)
    # The labels are explicit because Matplotlib's automatic legend omits those that start with an underscore.
    axes.legend(curves, list(results.scores), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    return _encode_figure(figure)


class GalleryExample(NamedTuple):
    rank: str
    name: str
    error_fraction: float
    jpeg: bytes


def _select_examples(per_image_counts: Array) -> dict[str, int]:
    """Return the indices into `per_image_counts` with the lowest, median and highest error fraction."""
    order = np.argsort(compute_error_fractions(per_image_counts), kind="stable")
    # An image with no counted pixels has zero error, so it must not be ranked as the best.
    order = order[per_image_counts[order].any(axis=1)] if per_image_counts.any() else order
    return {"Best": int(order[0]), "Median": int(order[(len(order) - 1) // 2]), "Worst": int(order[-1])}


def _stack_horizontally(*images: Array) -> Array:
    return np.hstack([limit_image_size(image, _MAX_EXAMPLE_SIZE) for image in images])


def render_gallery(predictor: Predictor, subset: Subset, per_image_counts: Array) -> list[GalleryExample]:
    """Return the best, median and worst image of `subset`, each next to the error map of `predictor`.

    `per_image_counts` has the (N, 4) confusion counts by which the images are ranked.
    """
    examples = []
    for rank, index in _select_examples(per_image_counts).items():
        name, (image, labels) = subset.names[index], subset.read_sample(index)
        colours = normalise_image(image).colours
        panel = _stack_horizontally(
            colours, render_error_map(colours, predictor.predict_mask(name, image).mask, labels)
        )
        examples.append(
            GalleryExample(rank, name, compute_error_fractions(per_image_counts)[index], encode_jpeg(panel))
        )
    return examples


def render_median_example(predictor: Predictor, subset: Subset, per_image_counts: Array) -> tuple[str, bytes]:
    """Return the name of the median-error image of `subset`, and a PNG of it with the masks of `predictor`.

    `per_image_counts` has the (N, 4) confusion counts by which the images are ranked.
    """
    index = _select_examples(per_image_counts)["Median"]
    image = subset.read_sample(index)[0]
    prediction = predictor.predict_mask(subset.names[index], image)
    masks = [
        np.dstack([render_binary_mask(mask)] * 3) for mask in (prediction.mask, prediction.cleaned) if mask is not None
    ]
    return subset.names[index], encode_png(_stack_horizontally(normalise_image(image).colours, *masks))
