"""The results that `evaluate` and `run` return, and their formatting as text tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from skinseg.evaluation.aggregation import compute_defined_rates, count_undefined_rates, get_per_image_counts
from skinseg.evaluation.leakage import describe_leaks
from skinseg.text_tables import escape_unprintable, format_table

_RATE_TITLES = {
    "fn_rate": "false dismissal",
    "fp_rate": "false detection",
    "precision": "precision",
    "f1": "F1",
    "iou": "IoU",
}


def _format_rates(values: dict[str, float | None]) -> list[str]:
    return [
        "" if name not in values else "undefined" if values[name] is None else f"{values[name]:.4f}"
        for name in _RATE_TITLES
    ]


def _format_rate_table(row_heading: str, rows: dict[str, dict[str, float | None]]) -> str:
    return format_table(
        [row_heading, *_RATE_TITLES.values()], [[name, *_format_rates(values)] for name, values in rows.items()]
    )


def _describe_undefined_rates(models: dict[str, Any]) -> str:
    """Return a sentence that counts the images excluded from the per-image means of `models` for undefined rates."""
    counts = [count_undefined_rates(entry) for entry in models.values()]
    parts = []
    for rate, title in _RATE_TITLES.items():
        min_count, max_count = min(count[rate] for count in counts), max(count[rate] for count in counts)
        if max_count:
            count_text = str(max_count) if min_count == max_count else f"{min_count} to {max_count}"
            parts.append(f"{count_text} for {title}")
    return f"Images left out of the means, as their rate is undefined: {', '.join(parts) or 'none'}."


def format_scores(record: dict[str, Any]) -> str:
    """Return the evaluation `record` as the text tables that `skinseg evaluate` prints."""
    return "\n\n".join(_format_sections(record))


def _format_sections(record: dict[str, Any]) -> Iterator[str]:
    models, count_text = record["models"], f"({len(record['images'])} images)"
    pooled = {name: entry["pooled"] for name, entry in models.items()}
    yield f"Pooled over pixels, raw masks {count_text}\n{_format_rate_table('model', pooled)}"
    yield from map(escape_unprintable, describe_leaks(record))
    if cleaned := {name: entry["cleaned"]["pooled"] for name, entry in models.items() if "cleaned" in entry}:
        yield f"Pooled over pixels, cleaned masks {count_text}\n{_format_rate_table('model', cleaned)}"
    means = {name: entry["per_image_mean"] for name, entry in models.items()}
    means |= {f"{name}, published": {"f1": f1} for name, f1 in record.get("published", {}).items()}
    table = _format_rate_table("model", means)
    yield f"Per-image mean, raw masks {count_text}\n{table}\n{_describe_undefined_rates(models)}"
    for name, entry in models.items():
        if groups := entry.get("groups"):
            rows = [
                [group, len(summary["per_image"]["tp"]), *_format_rates(summary["pooled"])]
                for group, summary in groups.items()
            ]
            table = format_table(["group", "images", *_RATE_TITLES.values()], rows)
            yield f"By group, pooled over pixels: {escape_unprintable(name)}\n{table}"
    best_model = min(models, key=lambda name: models[name]["fp"] + models[name]["fn"])
    rows = [[image["image"], f"{image['wrong']:.2%}", *_format_rates(image)] for image in models[best_model]["worst"]]
    table = format_table(["image", "wrong", *_RATE_TITLES.values()], rows)
    yield f"Worst images, by share of wrong pixels: {escape_unprintable(best_model)}\n{table}"


class Rates(NamedTuple):
    """False-negative rate, false-positive rate, precision, F1 and IoU. A rate whose denominator is 0 is None."""

    fn_rate: float | None
    fp_rate: float | None
    precision: float | None
    f1: float | None
    iou: float | None


class Scores:
    """The scores of one model.

    Attributes
    ----------
    tp, fp, fn, tn : int
        The confusion counts over the known pixels of all images.
    pooled : Rates
        The rates of those counts.
    per_image_mean : Rates
        The mean of each per-image rate, over the images for which it is defined.
    """

    def __init__(self, entry: dict[str, Any], images: Sequence[str]) -> None:
        self._entry, self._images = entry, images
        self.tp, self.fp, self.fn, self.tn = entry["tp"], entry["fp"], entry["fn"], entry["tn"]
        self.pooled, self.per_image_mean = Rates(**entry["pooled"]), Rates(**entry["per_image_mean"])

    @property
    def per_image(self) -> dict[str, Rates]:
        """The rates of each image, by image name."""
        counts = get_per_image_counts(self._entry)
        return {image: Rates(**compute_defined_rates(row)) for image, row in zip(self._images, counts, strict=True)}

    @property
    def cleaned(self) -> "Scores | None":
        """The scores after the model's clean-up, or None for predicted mask files."""
        return Scores(self._entry["cleaned"], self._images) if "cleaned" in self._entry else None

    @property
    def groups(self) -> dict[str, "Scores"]:
        """The scores of each group of images, by group name. It is empty if no grouping was requested."""
        return {name: Scores(entry, entry["images"]) for name, entry in self._entry.get("groups", {}).items()}

    def __repr__(self) -> str:
        return _format_rate_table(
            "", {"pooled": self._entry["pooled"], "per-image mean": self._entry["per_image_mean"]}
        )


class Evaluation(Mapping[str, Scores]):
    """A mapping from model names to `Scores`. It prints as the tables of `skinseg evaluate`.

    Attributes
    ----------
    main : str
        The name of the best model on a run's validation images, or otherwise of the first model.
    pooled, per_image_mean, per_image, groups
        The attributes of the `Scores` of `main`.
    record : dict
        The content of the JSON scores file.
    notes : list of str
        The warnings that the command would print, such as the list of excluded files.
    """

    def __init__(self, record: dict[str, Any], notes: Sequence[str] = ()) -> None:
        self.record, self.notes = record, list(notes)
        self.main: str = record.get("main") or next(iter(record["models"]))
        scores = self[self.main]
        self.pooled, self.per_image_mean, self.groups = scores.pooled, scores.per_image_mean, scores.groups

    @property
    def per_image(self) -> dict[str, Rates]:
        """The main model's rates for each image, by image name."""
        return self[self.main].per_image

    def __getitem__(self, name: str) -> Scores:
        return Scores(self.record["models"][name], self.record["images"])

    def __iter__(self) -> Iterator[str]:
        return iter(self.record["models"])

    def __len__(self) -> int:
        return len(self.record["models"])

    def __repr__(self) -> str:
        return "\n".join([*map(escape_unprintable, self.notes), format_scores(self.record)])
