from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from skimage import data

from tests.helpers.common import make_scene, run_cli, save_file, write_config, write_dataset

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
CONFIGS = Path(__file__).parents[1] / "configs"


@pytest.fixture(scope="session")
def astronaut():
    image = data.astronaut()
    image.flags.writeable = False
    return image


@pytest.fixture
def face(astronaut):
    return astronaut[40:200, 160:290].copy()


@pytest.fixture
def config(tmp_path):
    """A one-model experiment on generated photos."""
    return write_config(write_dataset(tmp_path))


def make_shaded_scene(seed):
    """Return `make_scene(seed)` with a gradient on the skin that spans the brightness range of all scenes.

    `make_scene` gives each scene one brightness, so six scenes can leave gaps in an RGB histogram of skin.
    """
    image, skin = make_scene(seed)
    brightness = np.linspace(0.45, 1.15, skin.sum())[:, None]
    noise = image[skin] - image[skin].mean(axis=0)
    image[skin] = (brightness * (205, 150, 125) + noise).clip(0, 255)
    return image, skin


def write_shaded_dataset(directory):
    """Write 18 shaded scenes and their masks to `directory`, and return it."""
    for seed in range(18):
        image, skin = make_shaded_scene(seed)
        # The split depends on the file bytes, which must not vary with Pillow's compressor.
        save_file(directory / "images" / f"{seed}.png", image, compress_level=0)
        save_file(directory / "masks" / f"{seed}.png", skin)
    return directory


@pytest.fixture
def unseen_scene():
    """An (image, skin mask) pair from the distribution of `full_run` that is in none of its subsets."""
    return make_shaded_scene(100)


@pytest.fixture(scope="session")
def full_run(tmp_path_factory):
    """The folder in which configs/compare.yaml has been run on generated photos."""
    folder = write_shaded_dataset(tmp_path_factory.mktemp("full"))
    settings = {"run_dir": folder / "run", "data.images": folder / "images", "data.masks": folder / "masks"}
    settings |= {"data.skin": "auto", "split.train": 6, "split.validation": 6, "split.test": 6}
    settings |= {"models.superpixel.regions": 150, "models.bayes.bins": "8,16"}
    result = run_cli("run", CONFIGS / "compare.yaml", *(f"--set={key}={value}" for key, value in settings.items()))
    (folder / "stdout.txt").write_text(result.stdout)
    return folder


def pytest_configure(config):
    config.addinivalue_line("markers", "compatibility: also run on the oldest dependencies and the newest Python")
