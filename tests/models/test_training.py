"""Network training, augmentation and ONNX conversion."""

import warnings

import numpy as np
import pytest

from skinseg import load_model
from tests.helpers.common import (
    RELEASED_NETWORKS,
    get_cli_error,
    import_or_skip,
    make_scene,
    read_pixels,
    run_cli,
    save_file,
    write_config,
)

# torch, timm and ONNX warn about their own internals.
with warnings.catch_warnings(action="ignore"):
    torch = import_or_skip("torch")
    import_or_skip("timm")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def convert_to_batch(image):
    return torch.tensor(image).permute(2, 0, 1)[None].float()


@pytest.mark.parametrize("model", RELEASED_NETWORKS, ids=lambda path: path.stem)
def test_stored_network_converts_to_torch_and_back(model, astronaut):
    from skinseg.models.network.graph import get_graph
    from skinseg.models.network.runtime import load_graph
    from skinseg.models.network.training.onnx_conversion import convert_to_onnx, load_trainable_network

    model_data, image = load_model(model).data, astronaut[:320, :384].copy()
    network = load_trainable_network(model_data)
    for expected, actual in zip(
        load_graph(get_graph(model_data))(image), network(convert_to_batch(image)), strict=True
    ):
        assert (torch.tensor(expected) - actual[0]).abs().max() < 1e-2
    torch.manual_seed(0)
    with torch.no_grad():
        # The stored weights are quantised already, which would hide the quantisation error.
        for weights in network.parameters():
            weights *= 1 + 0.02 * torch.randn_like(weights)
    graph = convert_to_onnx(network).SerializeToString()
    for actual, expected in zip(load_graph(graph)(image), network(convert_to_batch(image)), strict=True):
        assert 0 < (torch.tensor(actual).sigmoid() - expected[0].sigmoid()).abs().mean() < 0.003
    assert b".py" not in graph[-2000:] and b"site-packages" not in graph


@pytest.mark.parametrize("encoder", ["mobilenetv3_small_100", "mobilenetv1_100", "mobilenetv4_conv_small_050"])
def test_batch_norm_folding_preserves_output(encoder):
    from skinseg.models.network.training.architectures import Student
    from skinseg.models.network.training.onnx_conversion import fold_batch_norms

    torch.manual_seed(0)
    student, images = Student(encoder, pretrained=False).train(), torch.rand(4, 3, 64, 96) * 255
    with torch.no_grad():
        for _ in range(20):
            student(images)
        (expected,) = student.eval()(images)
        fold_batch_norms(student)
        assert expected.std() > 0.01 and torch.allclose(student(images)[0], expected, atol=1e-3)


def test_normalisation_matches_encoder_config():
    from skinseg.models.network.training.architectures import Student

    # TensorFlow's weights expect inputs on -1 to 1.
    normalise = Student("tf_mobilenetv3_small_100.in1k", pretrained=False).normalise
    assert torch.allclose(normalise(torch.tensor([0.0, 255.0]).expand(1, 3, 1, 2)), torch.tensor([-1.0, 1.0]))


def test_crop_targets_align_with_image():
    from skinseg.models.network.training.sampling import CropSampler, TrainingExample

    masks = [skin * np.uint8(255) for _, skin in (make_scene(seed, (96, 128)) for seed in range(4))]
    sampler = CropSampler([TrainingExample(np.dstack([mask] * 3), np.dstack([mask, mask])) for mask in masks], 64)
    for spec in sampler.sample_crops(np.ones(4), 40, 64, np.random.default_rng(0)):
        channels, is_outside = sampler.extract_crop(spec)
        assert np.abs(channels[0].astype(int) - channels[3])[~is_outside].max() <= 1
        # If the crop contains the entire disc, its centroid must be at the transformed original centroid.
        expected_centre = spec.transform @ [*np.argwhere(masks[spec.index]).mean(axis=0)[::-1], 1]
        if not channels[3, [0, -1]].any() and not channels[3, :, [0, -1]].any() and channels[3].any():
            assert np.abs(np.argwhere(channels[3] > 127).mean(axis=0)[::-1] - expected_centre).max() < 0.5


def test_augmentation_covers_dark_skin_and_coloured_light():
    from skinseg.models.network.training.augmentations import augment_images

    torch.manual_seed(0)
    image, skin = map(torch.tensor, make_scene(1, (64, 64)))
    augmented = augment_images(
        (image.permute(2, 0, 1) / 255).expand(200, 3, 64, 64), skin.float().expand(200, 1, 64, 64)
    )
    skin_colours, background_brightness = augmented[:, :, skin].mean(2), augmented[:, :, ~skin].mean((1, 2))
    assert ((skin_colours.mean(1) < 0.15) & (background_brightness > 0.3)).sum() >= 4
    assert (skin_colours[:, 2] > 1.5 * skin_colours[:, 0]).any() and augmented.min() >= 0 and augmented.max() <= 1


def test_all_skin_fine_tuning_preserves_background(tmp_path, astronaut):
    rng = np.random.default_rng(0)
    for index in range(18):
        save_file(tmp_path / f"images/{index}.png", rng.normal((190, 140, 120), 8, (64, 64, 3)).astype(np.uint8))
        save_file(tmp_path / f"masks/{index}.png", np.ones((64, 64), bool))
    model_config = "kind: network, steps: 30, batch: 3, crop: 96, size: 128, learning_rate: 4e-4"
    run_cli("run", write_config(tmp_path, f"{{mine: {{{model_config}}}}}"))
    fine_tuned = load_model(tmp_path / "run")
    assert fine_tuned.segment(read_pixels(tmp_path / "images/0.png")).mask.mean() > 0.9
    assert fine_tuned.segment(astronaut).mask[260:].mean() < 0.05
    assert len(fine_tuned.segment(astronaut).faces) == 1


def test_fine_tuning_reduces_error_and_resumes_deterministically(config, monkeypatch):
    from skinseg.experiment.run_directory import CheckpointFile
    from skinseg.models.network.training import trainer

    write_config(config.parent, "{mine: {kind: network, steps: 24, batch: 4, crop: 64, size: 96, learning_rate: 1e-3}}")
    run_cli("run", config)
    image, skin = make_scene(100)
    initial_error, final_error = (
        (load_model(model).segment(image).mask != skin).mean() for model in (None, config.parent / "run")
    )
    assert final_error < initial_error / 2

    def save_and_interrupt(checkpoint, arrays, save=CheckpointFile.save_arrays):
        save(checkpoint, arrays)
        if arrays["done"] == 3:
            raise KeyboardInterrupt

    resume_arguments = config, "--set", f"run_dir={config.parent}/second"
    with monkeypatch.context() as patched:
        patched.setattr(trainer, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        patched.setattr(CheckpointFile, "save_arrays", save_and_interrupt)
        run_cli("run", *resume_arguments, expected_status=1)
    assert "resuming from step 3 of 24" in run_cli("run", *resume_arguments).stderr
    resumed, uninterrupted = (
        load_model(config.parent / run_name).segment(image).score for run_name in ("second", "run")
    )
    assert np.abs(resumed - uninterrupted).mean() < (0.05 if torch.cuda.is_available() else 1e-3)


def test_non_network_init_prints_error(config):
    assert "must name a network" in get_cli_error(
        "run", write_config(config.parent, "{mine: {kind: network, init: paper}}")
    )


def test_large_network_as_init_prints_error(config):
    write_config(config.parent, "{mine: {kind: network, init: network-large}}")
    assert "cannot be fine-tuned" in get_cli_error("run", config)
