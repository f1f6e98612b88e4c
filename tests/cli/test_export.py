import cv2
import numpy as np
import onnx
import pytest

from skinseg import load_model
from skinseg.models.network.runtime import load_graph, onnxruntime
from tests.helpers.common import get_cli_error, run_cli


@pytest.fixture(scope="module")
def exported_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "skin.onnx"
    run_cli("export", "-o", path)
    return path


def run_onnx_model(path, images):
    batch = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32)
    return onnxruntime.InferenceSession(path).run(["skin"], {"image": batch})[0]


def test_exported_batch_matches_stored_network(exported_path, astronaut):
    onnx.checker.check_model(exported_path, full_check=True)
    model_data, images = load_model().data, [astronaut[::2, ::2], astronaut[:256, 100:356], astronaut[256:, 256:]]
    network = load_graph(model_data.arrays["onnx"].tobytes())
    for score, image in zip(run_onnx_model(exported_path, images), images, strict=True):
        logits = cv2.resize(network(image)[0][0], (256, 256))
        assert np.abs(score - 1 / (1 + np.exp(model_data.values["cut"] - logits))).max() < 1e-3


@pytest.mark.compatibility
def test_export_accepts_any_size_and_matches_segment(exported_path, astronaut):
    image = astronaut[:251, 90:367]
    skin = run_onnx_model(exported_path, [image])
    assert skin.shape == (1, 1, 251, 277)
    actual, expected = skin[0, 0] > 0.5, load_model().segment(image).mask
    assert (actual & expected).sum() / (actual | expected).sum() > 0.85


def test_export_replaces_only_previous_export(exported_path, tmp_path):
    run_cli("export", "-o", exported_path)
    (tmp_path / "existing.onnx").write_text("user data")
    assert "--overwrite" in get_cli_error("export", "-o", tmp_path / "existing.onnx")
    assert "only a network" in get_cli_error("export", "bayes", "-o", tmp_path / "b.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
