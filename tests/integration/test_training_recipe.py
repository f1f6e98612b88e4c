"""The script that makes the bundled `network-large`."""

import json
import warnings

import cv2
import numpy as np
import pytest

from skinseg import load_model
from skinseg.io.filesystem import write_bytes
from skinseg.models.network.graph import get_graph
from skinseg.models.network.runtime import load_graph
from tests.helpers.common import RELEASED_NETWORKS, import_or_skip, make_scene

with warnings.catch_warnings(action="ignore"):
    torch = import_or_skip("torch")
    timm = import_or_skip("timm")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run whose preparation stages are complete, on four generated images."""
    from scripts.training import images, sampling
    from scripts.training.config import DEFAULT_RECIPE, Run, load_recipe
    from scripts.training.partial_labels import POSITIVE, LabelChannel

    recipe = load_recipe(DEFAULT_RECIPE).model_copy(update={"crop_size": 56, "steps": 12, "input_size": 56})
    run, records = (
        Run(recipe, tmp_path, tmp_path),
        [images.ImageRecord("people", str(seed), "none") for seed in range(4)],
    )
    monkeypatch.setattr(sampling, "list_images", lambda _run: records)
    for seed, record in enumerate(records):
        image, skin = make_scene(seed, (96, 160))
        labels = np.zeros((len(LabelChannel), *skin.shape), np.uint8)
        labels[LabelChannel.BODY][skin] = labels[LabelChannel.CLOTHES][~skin] = POSITIVE
        write_bytes(run.get_path("images", record.name, ".webp"), images.encode_webp(image, 95))
        write_bytes(run.get_path("faces", record.name, ".json"), json.dumps([]).encode())
        write_bytes(run.get_path("partial-labels", record.name, ".png"), cv2.imencode(".png", np.vstack(labels))[1])
    write_bytes(run.get_path("networks", recipe.base_commit, ".npz"), RELEASED_NETWORKS[1].read_bytes())
    return run


def test_listed_images_cover_all_sources_with_unique_names(tmp_path):
    from scripts.training.config import DEFAULT_RECIPE, Run, load_recipe
    from scripts.training.images import list_images

    recipe = load_recipe(DEFAULT_RECIPE)
    records = list_images(Run(recipe, tmp_path, tmp_path))
    assert {record.source for record in records} == set(recipe.sources)
    assert len({record.name for record in records}) == len(records)


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ({"BODY": 200}, (1, 1, 0)),
        ({"BODY": 200, "LIPS": 200}, (0, 1, 0)),
        ({"BODY": 255, "BEARD": 200}, (0, 1, 0)),
        ({"BODY": 200, "BEARD": 255}, (1, 0, 0)),
        ({"BODY": 0, "BEARD": 255}, (0, 1, 0)),
        ({"BODY": 230}, (0, 0, 1)),
    ],
)
def test_skin_label_combines_body_and_features(codes, expected):
    from scripts.training.partial_labels import LabelChannel
    from scripts.training.sampling import convert_labels

    labels = torch.tensor([codes.get(channel.name, 0) for channel in LabelChannel], dtype=torch.uint8)
    assert tuple(convert_labels(labels.view(-1, 1, 1))[:: len(LabelChannel), 0, 0].tolist()) == expected


def test_crop_keeps_labels_aligned_with_image(run, monkeypatch):
    from scripts.training import sampling

    monkeypatch.setattr(sampling, "augment_images", lambda images, *_, **__: images)
    images = {name: sampling.read_cached_image(run, name) for name in sampling.compute_sampling_weights(run)}
    for name, image in images.items():
        image[:] = cv2.imread(str(run.get_path("partial-labels", name, ".png")))[: len(image)]
    monkeypatch.setattr(sampling, "read_cached_image", lambda _run, name: images[name])
    torch.manual_seed(0)
    crops = torch.stack(
        [sampling.sample_crop(run, name, is_hard=is_hard) for name in images for is_hard in [False, True] * 3]
    )
    assert np.corrcoef(crops[:, 0].ravel(), crops[:, 3].ravel())[0, 1] > 0.99


def test_trained_decoder_is_bundled_with_same_outputs(run, monkeypatch):
    from scripts.training import bundling
    from scripts.training.decoder_training import train_decoder
    from skinseg.models.network import graph

    create_model = timm.create_model

    def create_small_model(name, pretrained, **options):
        return create_model(name, **({"depth": 4, "embed_dim": 96, "num_heads": 2} if "vit" in name else options))

    monkeypatch.setattr(timm, "create_model", create_small_model)
    for module in (bundling, graph):
        monkeypatch.setattr(module, "BUNDLED_DIRECTORY", str(run.directory))
    network, (image, skin) = train_decoder(run), make_scene(9, (56, 112))
    with torch.no_grad():
        expected_outputs = network(torch.tensor(image).permute(2, 0, 1)[None].float())
    # Untrained, the part logits lie near -3.
    clothes, hair = expected_outputs[2][0, [-1, -2]][:, ~skin[2::4, 2::4]].mean(1)
    assert clothes > hair + 0.5
    bundling.bundle_network(run.recipe, network)
    actual_outputs = load_graph(get_graph(load_model(run.directory / "network-large.npz").data))(image)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert np.abs(actual - expected[0].numpy()).mean() < 0.05
