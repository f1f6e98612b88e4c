import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from sklearn import metrics

from skinseg.core.geometry import resize_image
from skinseg.core.labels import Labels
from skinseg.core.metrics import compute_confusion_counts, compute_rates, find_best_threshold
from skinseg.core.model_output import SCORE_LUT, apply_threshold, quantise_by_rank
from skinseg.core.morphology import CleanupSizes, clean_mask, grow_mask, tune_cleanup
from skinseg.core.visualisation import render_cutout, tint_image
from skinseg.evaluation.aggregation import compute_interval, resample_totals
from skinseg.models.histogram import compute_likelihood_ratio, smooth_histogram
from skinseg.models.network.edges import upsample_scores
from skinseg.tracking.smoothing import TemporalSmoother

masks = arrays(bool, (9, 11))
counts = arrays(np.int64, 12, elements=st.integers(0, 5))
raw_scores = arrays(np.float64, 12, elements=st.sampled_from([0, 1e-11, 1e-5, 0.2, 0.5, 1]))


@given(masks, masks, masks)
def test_confusion_counts_and_rates_match_scikit_learn(predicted, skin, known):
    assume((skin & known).any())
    tn, fp, fn, tp = metrics.confusion_matrix(skin[known], predicted[known], labels=[False, True]).ravel()
    confusion_counts = compute_confusion_counts(predicted, Labels((skin & known) * np.uint8(255), known))
    assert confusion_counts.tolist() == [tp, fp, fn, tn]
    assert compute_rates(confusion_counts)["f1"] == pytest.approx(metrics.f1_score(skin[known], predicted[known]))
    assert compute_rates(confusion_counts)["iou"] == pytest.approx(metrics.jaccard_score(skin[known], predicted[known]))


def test_rate_with_zero_denominator_is_nan():
    rates = compute_rates(np.array([0, 0, 0, 9]))
    assert [name for name, value in rates.items() if not np.isnan(value)] == ["fp_rate"]


@given(raw_scores, counts, counts, st.sampled_from(["fp+fn", "f1"]))
def test_best_threshold_matches_exhaustive_search(scores, skin, non_skin, objective):
    assume(skin.any() and non_skin.any())

    def compute_loss(threshold):
        tp, fp = skin[scores > threshold].sum(), non_skin[scores > threshold].sum()
        return 1 - 2 * tp / (tp + fp + skin.sum()) if objective == "f1" else fp / non_skin.sum() + 1 - tp / skin.sum()

    threshold, best_loss = find_best_threshold(scores, skin, non_skin, objective)
    assert threshold >= 0
    assert (
        best_loss
        == pytest.approx(compute_loss(threshold))
        == pytest.approx(min(map(compute_loss, [0, *scores, *scores / 2])))
    )


@given(raw_scores, counts, st.sampled_from([0, 1e-11, 0.3, 1]))
def test_rank_quantisation_preserves_order_and_threshold(scores, weights, threshold):
    score_u8 = quantise_by_rank(scores, threshold, weights)
    assert np.array_equal(score_u8 > 127, scores > threshold)
    assert (np.diff(score_u8[np.argsort(scores)].astype(int)) >= 0).all()


@pytest.mark.compatibility
@given(st.floats(0, 1) | st.sampled_from(SCORE_LUT.tolist()))
def test_uint8_threshold_matches_float_threshold(threshold):
    assert np.array_equal(apply_threshold(np.arange(256, dtype=np.uint8), threshold), threshold < SCORE_LUT)


def test_histogram_smoothing_wraps_first_axis_only():
    impulse = np.zeros((16, 16))
    impulse[0, 0] = 1
    unwrapped, wrapped = smooth_histogram(impulse, 1), smooth_histogram(impulse, 1, wrap=True)
    assert unwrapped[-1, 0] == wrapped[0, -1] == 0
    assert wrapped[-1, 0] == pytest.approx(unwrapped[1, 0])


def test_likelihood_ratio_normalises_class_counts():
    ratio = compute_likelihood_ratio(np.array([[30, 10]]), np.array([[10**6, 3 * 10**6]]), 0, False)
    np.testing.assert_allclose(ratio, [[3, 1 / 3]], rtol=1e-5)


@pytest.mark.compatibility
@given(st.integers(0, 99), st.integers(0, 2), st.integers(0, 2))
def test_morphology_matches_scipy(seed, opening, closing):
    mask = ndimage.uniform_filter(np.random.default_rng(seed).random((50, 50)), 5) > 0.5
    expected = mask
    for step, radius, border in (
        ("erosion", opening, 1),
        ("dilation", opening, 0),
        ("dilation", closing, 0),
        ("erosion", closing, 1),
    ):
        expected = getattr(ndimage, f"binary_{step}")(expected, np.ones((2 * radius + 1,) * 2), border_value=border)
    assert np.array_equal(clean_mask(mask, CleanupSizes(opening / 50, closing / 50)), expected)


@pytest.mark.compatibility
def test_cleanup_removes_small_components_and_preserves_holes():
    face = np.zeros((100, 100), bool)
    face[20:80, 20:80], face[40:44, 40:44] = True, False
    noisy_mask = face.copy()
    noisy_mask[5:8, 5:8] = noisy_mask[41, 41] = True
    assert np.array_equal(clean_mask(noisy_mask, CleanupSizes(min_area=0.01)), face)


def test_cleanup_tuning_enables_only_steps_that_lower_loss():
    assert tune_cleanup(lambda sizes: abs(sizes.closing - 0.004) + sizes.opening) == CleanupSizes(closing=0.004)


@pytest.mark.parametrize("size", [200, 600])
@pytest.mark.parametrize("fraction", [0.05, -0.05])
def test_grow_distance_scales_with_image_size(size, fraction):
    radius = np.hypot(*(np.indices((size, size)) / size - 0.5))
    assert grow_mask(radius < 0.3, fraction).mean() == pytest.approx(np.pi * (0.3 + fraction) ** 2, rel=0.04)


@pytest.mark.compatibility
@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("fraction", [0.1, -0.1])
def test_grow_preserves_uniform_mask(fill, fraction):
    assert (grow_mask(np.full((30, 30), fill), fraction) == fill).all()


@pytest.mark.compatibility
def test_feathered_cutout_is_zero_outside_mask(face):
    mask = np.zeros(face.shape[:2], bool)
    mask[40:120, 30:100] = True
    rgba = render_cutout(face, mask, 0.05)
    assert not rgba[~mask].any()
    assert np.array_equal(rgba[mask, :3], face[mask])
    assert 0 < rgba[40, 60, 3] < rgba[43, 60, 3] < rgba[80, 60, 3] == 255


def test_tint_changes_only_masked_pixels_of_copy(astronaut):
    mask = astronaut[..., 0] > 200
    assert np.array_equal((tint_image(astronaut, mask) != astronaut).any(axis=2), mask)


@pytest.mark.parametrize("bgr", [False, True])
def test_upsampled_scores_align_with_image_edges(bgr):
    y, x = np.indices((1200, 1600))
    expected = x > 800 + 0.3 * y + 5 * np.sin(y / 5)
    image = np.where(expected[..., None], (200, 140, 120), (90, 110, 160)).astype(np.uint8)
    logits = (resize_image(np.roll(expected, 3, axis=1).astype(np.float32), (160, 120)) - 0.5) * 6
    bilinear = resize_image(logits, (1600, 1200)) > 0
    score_u8 = np.zeros((1200, 1700), np.uint8)[:, 100:]
    upsample_scores(logits, resize_image(image, (160, 120)), image[..., ::-1] if bgr else image, score_u8, bgr=bgr)
    refined = score_u8 > 127
    assert (refined != expected)[:, 20:].sum() < (bilinear != expected)[:, 20:].sum() / 5


def test_bootstrap_interval_matches_normal_approximation():
    values = np.random.default_rng(1).normal(3, 1, 400)
    half_width = 1.96 * values.std() / 20
    assert compute_interval(resample_totals(values) / 400) == pytest.approx(
        values.mean() + np.array([0, -half_width, half_width]), abs=0.01
    )


@pytest.mark.compatibility
def test_temporal_smoothing_applies_only_to_static_pixels():
    before, after = np.zeros((2, 20, 40, 3), np.uint8)
    after[:, 20:] = 200
    smoother = TemporalSmoother()
    smoother(before, np.zeros((20, 40), np.uint8), 0)
    score_u8 = smoother(after, np.full((20, 40), 200, np.uint8), 1 / 30)
    assert 0 < score_u8[10, 5] < 128 and score_u8[10, 35] == 200
