import json
import re
import sys

import numpy as np
import pytest

from skinseg.core.labels import Labels
from skinseg.evaluation.aggregation import summarise_counts
from skinseg.experiment.report.analysis import (
    BootstrapResults,
    describe_best_space,
    evaluate_claims,
    find_shared_colours,
)
from skinseg.models.base import ModelData
from skinseg.models.fitting import Subset
from skinseg.models.model import Model
from skinseg.reporter import Reporter
from tests.helpers.common import read_pixels, run_cli


def make_results(**rates):
    """Return results on 50 images with binomial errors at `rates`, which maps each model name to (FN, FP).

    All models are histograms, except those named `vote` and `superpixel`.
    """
    rng, models = np.random.default_rng(0), {}
    for name, (fn_rate, fp_rate) in rates.items():
        fn, fp = rng.binomial(1000, fn_rate, 50), rng.binomial(1000, fp_rate, 50)
        summary = summarise_counts(np.column_stack([1000 - fn, fp, fn, 1000 - fp]))
        models[name] = summary | {
            "cleaned": summarise_counts(np.column_stack([1000 - fn, fp // 2, fn, 1000 - fp // 2]))
        }
    non_histogram_entries = {
        "vote": {"kind": "vote", "values": {"members": ["cbcr", "hs"], "votes": 1}},
        "superpixel": {"kind": "superpixel", "values": {}},
    }
    return BootstrapResults(
        {"images": list(range(50)), "models": models},
        {name: non_histogram_entries.get(name, {"kind": "histogram", "values": {"space": name}}) for name in rates},
    )


@pytest.mark.parametrize(
    ("vote", "superpixel", "verdicts"),
    [((0.3, 0.1), (0.05, 0.05), ["holds", "fails", "holds"]), ((0.05, 0.4), (0.3, 0.3), ["fails", "holds", "fails"])],
)
def test_hybrid_cleanup_and_superpixel_verdicts(vote, superpixel, verdicts):
    claims = evaluate_claims(make_results(cbcr=(0.1, 0.2), hs=(0.15, 0.25), vote=vote, superpixel=superpixel), None)
    assert [claims[number - 1].verdict for number in (4, 5, 9, 7)] == [*verdicts, "holds"]


def test_shared_colours_ignore_image_order():
    # Grey 1 is skin only in the second image, 2 only in the first, and 3 in neither. The model predicts all skin.
    greys, skin = np.uint8([[[1, 2, 3, 3]], [[1, 2, 2, 2]]]), np.uint8([[[0, 255, 0, 0]], [[255, 0, 0, 0]]])
    subset = Subset("test", "ab", lambda index: (np.dstack([greys[index]] * 3), Labels(skin[index])), Reporter())
    shared = find_shared_colours(Model(ModelData("m", "bayes", {}, {"table": np.full(1 << 24, 255, np.uint8)})), subset)
    assert (shared.fraction[0], shared.min_error) == pytest.approx((4 / 6, 1 / 6 + 1 / 2))


def test_mean_f1_excludes_undefined_images():
    summary = summarise_counts(np.array([[1, 0, 0, 9], [0, 0, 0, 10], [1, 2, 0, 7]]))
    assert BootstrapResults({"images": "abc", "models": {"m": summary}}, {}).mean_f1["m"][0] == 0.75


@pytest.mark.parametrize(
    ("hs", "expected_verdicts", "expected_answer"),
    [
        ((0.2, 0.3), ["holds", "holds", "fails"], "Yes, on these images: cbcr"),
        ((0.1, 0.2), ["holds", "inconclusive", "holds"], "Not on these images: "),
        ((0.1, 0.05), ["fails", "fails", "fails"], "Yes, on these images: hs"),
    ],
)
def test_colour_space_verdicts(hs, expected_verdicts, expected_answer):
    results = make_results(cbcr=(0.1, 0.2), hs=hs)
    claims = evaluate_claims(results, None)
    assert [claim.verdict for claim in claims[:3]] == expected_verdicts
    assert claims[3].verdict == "inconclusive" and claims[3].remark.startswith("Not tested")
    assert describe_best_space(results).startswith(expected_answer)


def test_full_report_has_all_figures_and_claims(full_run):
    report_directory = full_run / "run/report"
    assert all(read_pixels(report_directory / f"figure{number}.png").std() > 5 for number in range(1, 7))
    claims = json.loads((report_directory / "report.json").read_text())["claims"]
    assert len(claims) == 9 and all(claim["checks"] for claim in claims)
    page = (report_directory / "index.html").read_text(encoding="utf-8")
    links = re.findall(r'(?:src|href)="(.{5})', page)
    assert set(links) == {"data:"} and len(links) == 12
    assert all(f"\n{name} " in (full_run / "stdout.txt").read_text() for name in ("rg", "no-cielab", "all"))


@pytest.mark.compatibility
@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that allows any name")
def test_report_escapes_file_names(config):
    for path in config.parent.glob("*/*.png"):
        path.rename(path.with_name(f'<b id="$x^$\udce9">{path.name}'))
    run_cli("run", config)
    page = (config.parent / "run/report/index.html").read_text(encoding="utf-8")
    assert "&lt;b id=" in page and "<b id" not in page
