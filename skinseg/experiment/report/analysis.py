"""The bootstrap analysis of a run's test scores, and of the paper's claims.

A claim is a set of comparisons. It holds if every 95% interval lies in the claimed range, fails if any lies
wholly outside it, and is inconclusive otherwise.
"""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from skinseg._typing import Array
from skinseg.core.labels import count_image_colours, merge_colour_counts
from skinseg.core.lut import COLOUR_COUNT, compute_lut_index
from skinseg.core.metrics import compute_loss, compute_rates
from skinseg.evaluation.aggregation import Interval, compute_interval, get_per_image_counts, resample_totals
from skinseg.models.fitting import Subset
from skinseg.models.model import Model

_PAPER_FN_RATE = 0.09
# The paper states no tolerances, so these two are this project's choice.
_FN_TOLERANCE = 0.02
_MAX_SMALL_DIFFERENCE = 0.05
# Bootstrap intervals from fewer test images do not generalise to other images.
_MIN_IMAGES = 5
_RATE_LABELS = {"fp_rate": "FP", "fn_rate": "FN", "error": "FP + FN"}


class BootstrapResults:
    """The resampled test scores of the `evaluation` record. `tuned` has the entries of the models that the run fitted.

    `raw[name][rate]`, `cleaned[name][rate]` and `mean_f1[name]` have the observed value at index 0, followed by one
    value per resample. The rate "error" is FP + FN.
    """

    def __init__(self, evaluation: dict[str, Any], tuned: dict[str, Any]) -> None:
        self.images: list[str] = evaluation["images"]
        self.scores: dict[str, Any] = evaluation["models"]
        self.tuned = tuned
        self.published: dict[str, float] = evaluation.get("published", {})
        cleaned = {name: entry["cleaned"] for name, entry in self.scores.items() if "cleaned" in entry}
        counts = np.stack([get_per_image_counts(entry) for entry in (*self.scores.values(), *cleaned.values())], axis=1)
        f1 = compute_rates(counts)["f1"]
        # Six columns are resampled together: the four counts, the image's F1, and whether that F1 is defined.
        totals = resample_totals(np.dstack([counts, np.nan_to_num(f1), ~np.isnan(f1)])).swapaxes(0, 1)
        raw_totals = dict(zip(self.scores, totals[: len(self.scores)], strict=True))
        cleaned_totals = dict(zip(cleaned, totals[len(self.scores) :], strict=True))
        self.raw = {name: _compute_rates_and_error(sums[:, :4]) for name, sums in raw_totals.items()}
        self.cleaned = {name: _compute_rates_and_error(sums[:, :4]) for name, sums in cleaned_totals.items()}
        with np.errstate(invalid="ignore"):
            self.mean_f1 = {name: sums[:, 4] / sums[:, 5] for name, sums in raw_totals.items()}
        histograms = {name: entry["values"] for name, entry in tuned.items() if entry["kind"] == "histogram"}
        self.hue_wrapped_models = [name for name, values in histograms.items() if values.get("wrap_hue")]
        # The iteration is reversed so that the first model of each colour space represents it.
        first_by_space = {
            values["space"]: name
            for name, values in reversed(histograms.items())
            if name not in self.hue_wrapped_models
        }
        self.model_by_space = dict(reversed(first_by_space.items()))
        self.single_space_models = list(self.model_by_space.values())
        self.hybrids = [name for name, entry in tuned.items() if self._is_majority_vote(entry)]

    def _is_majority_vote(self, entry: dict[str, Any]) -> bool:
        members = entry["values"].get("members", [])
        return (
            len(members) > 1
            and set(members) <= set(self.single_space_models)
            and entry["values"]["votes"] == (len(members) + 1) // 2
        )

    @property
    def no_hsv_model(self) -> str | None:
        """The name of the paper's "-HSV" hybrid, or None if the run has no such vote."""
        expected_members = {self.model_by_space.get(space) for space in ("rg", "cbcr", "xy", "ab")}
        return next(
            (name for name in self.hybrids if set(self.tuned[name]["values"]["members"]) == expected_members), None
        )

    def select_best_on_validation(self, names: list[str]) -> str:
        """Return the model in `names` that has the lowest validation loss."""
        return min(names, key=lambda name: self.tuned[name]["validation_loss"])


def _compute_rates_and_error(totals: Array) -> dict[str, Array]:
    return compute_rates(totals) | {"error": compute_loss(totals, "fp+fn")}


class SharedColours(NamedTuple):
    """The colour overlap between skin and non-skin in the test images.

    `fraction` is, per resample, the fraction of `model`'s false positives whose exact colour is also labelled as skin.
    `min_error` is the FP + FN of the optimal colour lookup table, fitted to the test images.
    """

    model: str
    fraction: Array
    min_error: float


def find_shared_colours(model: Model, subset: Subset) -> SharedColours | None:
    """Return the SharedColours of the colour `model` on `subset`, or None if that lacks skin or non-skin pixels."""
    table = model.data.arrays["table"]
    is_skin = np.zeros(COLOUR_COUNT, bool)
    # Per image: the false positive count, and the codes and counts of those colours not yet labelled as skin.
    false_detections = []

    def iterate_colour_counts() -> Iterator[tuple[Array, Array]]:
        for values, counts in subset.map(count_image_colours):
            codes, is_skin_label = values >> 1, values & 1 == 1
            is_skin[codes[is_skin_label]] = True
            is_false_positive = ~is_skin_label & (table[compute_lut_index(codes)] > 127)
            is_unmatched = is_false_positive & ~is_skin[codes]
            false_detections.append(
                (counts[is_false_positive].sum(), codes[is_unmatched], counts[is_unmatched].astype(np.int32))
            )
            yield values, counts

    colours = merge_colour_counts(iterate_colour_counts())
    if not (colours.skin.any() and colours.non_skin.any()):
        return None
    totals = resample_totals(
        np.array([(total - counts[~is_skin[codes]].sum(), total) for total, codes, counts in false_detections])
    )
    min_error = np.minimum(colours.skin / colours.skin.sum(), colours.non_skin / colours.non_skin.sum()).sum()
    with np.errstate(invalid="ignore"):
        return SharedColours(model.name, totals[:, 0] / totals[:, 1], float(min_error))


class IntervalCheck(NamedTuple):
    label: str
    interval: Interval | None
    verdict: str


class Claim(NamedTuple):
    text: str
    verdict: str
    checks: list[IntervalCheck]
    remark: str


def _check_interval(label: str, statistic: Array, low: float = 0.0, high: float = math.inf) -> IntervalCheck:
    """Test whether the interval of the resampled `statistic` lies strictly between `low` and `high`."""
    verdict = "inconclusive"
    if interval := compute_interval(statistic):
        if low < interval.low and interval.high < high:
            verdict = "holds"
        elif interval.high <= low or interval.low >= high:
            verdict = "fails"
    return IntervalCheck(label, interval, verdict)


def evaluate_claims(results: BootstrapResults, shared_colours: SharedColours | None) -> list[Claim]:
    """Return the paper's nine claims with their verdicts on `results`. Only claim 8 uses `shared_colours`."""
    raw, single_models, hybrids = results.raw, results.single_space_models, results.hybrids
    paper_models = single_models + hybrids

    def create_claim(text: str, checks: list[IntervalCheck], requirement: str, remark: str = "") -> Claim:
        if not checks:
            return Claim(text, "inconclusive", [], f"Not tested: it needs {requirement}.")
        if len(results.images) < _MIN_IMAGES:
            return Claim(text, "inconclusive", [], f"Not tested: it needs {_MIN_IMAGES} test images.")
        verdicts = {check.verdict for check in checks}
        worst_verdict = min(verdicts, key=("fails", "inconclusive", "holds").index)
        return Claim(text, worst_verdict, checks, remark)

    def check_lower_rate(rate: str, better: list[str], worse: list[str]) -> list[IntervalCheck]:
        return [
            _check_difference(results, rate, worse_model, better_model)
            for better_model, worse_model in product(better, worse)
        ]

    def get_models(*spaces: str) -> list[str]:
        return [results.model_by_space[space] for space in spaces if space in results.model_by_space]

    cbcr_and_ab, hs_models = get_models("cbcr", "ab"), get_models("hs") + results.hue_wrapped_models
    no_hsv_models = [results.no_hsv_model] if results.no_hsv_model else []
    superpixels = [name for name, entry in results.tuned.items() if entry["kind"] == "superpixel"]
    overlap_checks, overlap_remark = [], ""
    if shared_colours:
        label = f"{shared_colours.model}: false detections whose exact colour is also skin"
        overlap_checks = [_check_interval(label, shared_colours.fraction, 0.5)]
        overlap_remark = (
            "The claim requires over half. The optimal colour lookup table, fitted to the test images, has "
            f"FP + FN = {shared_colours.min_error:.3f}."
        )
    return [
        create_claim(
            "False detection exceeds false dismissal for every classifier.",
            [_check_interval(f"{name}: FP - FN", raw[name]["fp_rate"] - raw[name]["fn_rate"]) for name in paper_models],
            "histogram models",
        ),
        create_claim(
            "CbCr and ab each beat HS on both rates.",
            [check for rate in ("fp_rate", "fn_rate") for check in check_lower_rate(rate, cbcr_and_ab, hs_models)],
            "histogram models in hs, cbcr and ab",
            "" if results.hue_wrapped_models else "Tested only without hue wrap; add a model with wrap_hue.",
        ),
        create_claim(
            "The differences between colour spaces are small.",
            [
                _check_difference(results, "error", *pair, -_MAX_SMALL_DIFFERENCE, _MAX_SMALL_DIFFERENCE)
                for pair in combinations(single_models, 2)
            ],
            "histogram models in two spaces",
            f"Small is defined as a difference below {_MAX_SMALL_DIFFERENCE} in FP + FN.",
        ),
        create_claim(
            "Hybrids have lower false detection than any single classifier.",
            check_lower_rate("fp_rate", hybrids, single_models),
            "votes",
        ),
        create_claim(
            "Hybrids have lower false dismissal than single classifiers.",
            check_lower_rate("fn_rate", hybrids, single_models),
            "votes",
        ),
        create_claim(
            f"The -HSV hybrid has a false dismissal rate of {_PAPER_FN_RATE}.",
            [
                _check_interval(
                    f"{name}: FN", raw[name]["fn_rate"], _PAPER_FN_RATE - _FN_TOLERANCE, _PAPER_FN_RATE + _FN_TOLERANCE
                )
                for name in no_hsv_models
            ],
            "a vote of rg, cbcr, xy and ab",
            f"The tolerance is {_FN_TOLERANCE}. The paper's value is for MCG-Skin; other datasets may differ.",
        ),
        create_claim(
            "Morphology and component removal cut false detections.",
            [
                _check_interval(f"{name}: FP raw - cleaned", raw[name]["fp_rate"] - results.cleaned[name]["fp_rate"])
                for name in paper_models
            ],
            "histogram models",
        ),
        create_claim(
            "False detections come from colours that skin and non-skin share.",
            overlap_checks,
            "histogram models, and skin in the test images",
            overlap_remark,
        ),
        create_claim(
            "Superpixels would do better.",
            check_lower_rate("error", superpixels, paper_models),
            "a superpixel model, as in configs/paper.yaml",
        ),
    ]


def _check_difference(results: BootstrapResults, rate: str, first: str, second: str, *bounds: float) -> IntervalCheck:
    return _check_interval(
        f"{_RATE_LABELS[rate]}: {first} - {second}", results.raw[first][rate] - results.raw[second][rate], *bounds
    )


def describe_best_space(results: BootstrapResults) -> str:
    """Return a sentence that states whether one colour space in `results` has a significantly lower FP + FN."""
    errors = {name: results.raw[name]["error"][0] for name in results.single_space_models}
    if len(errors) < 2 or len(results.images) < _MIN_IMAGES or any(map(math.isnan, errors.values())):
        return f"Not tested: it needs two colour spaces and {_MIN_IMAGES} test images with skin."
    best_model, *other_models = sorted(errors, key=errors.__getitem__)
    worse_models = [
        name for name in other_models if _check_difference(results, "error", name, best_model).verdict == "holds"
    ]
    summary = (
        f"{best_model} has the lowest FP + FN ({errors[best_model]:.3f}, against up to {errors[other_models[-1]]:.3f})"
    )
    if worse_models == other_models:
        return f"Yes, on these images: {summary}, and it is significantly better than every other space."
    tied_names = ", ".join(name for name in other_models if name not in worse_models)
    return f"Not on these images: {summary}, but it is not significantly better than {tied_names}." + (
        f" It is significantly better than {', '.join(worse_models)}." if worse_models else ""
    )
