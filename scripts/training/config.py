"""The keys of recipe.yaml, and the locations of a run's inputs and intermediate files."""

import subprocess
from pathlib import Path
from typing import Literal, NamedTuple

import yaml

import skinseg
from skinseg.io.filesystem import write_bytes
from skinseg.models.fitting import StrictModel

DEFAULT_RECIPE = Path(__file__).with_name("recipe.yaml")


class SourceConfig(StrictModel):
    """One set of training images.

    `repository` and `commit` locate it on GitHub; without them it is a subdirectory of the data directory. `labels`
    selects the ground truth. Images are cached with the area of a `max_size` square at most, at WebP `quality`.
    `weight` is the relative probability of sampling from the set.
    """

    repository: str | None = None
    commit: str | None = None
    labels: Literal["model", "ccp", "fasseg", "fasseg-parts", "hgr", "all-skin", "no-skin"] = "model"
    max_size: int = 560
    quality: int = 74
    weight: float


class Recipe(StrictModel):
    """The whole recipe.

    The beard weights sample those faces, like a source's `weight`. The bundled `network` of `labeller_commit` labels
    the images that have no masks, and the decoder corrects the logits of that of `base_commit`. `encoder` is a timm
    model name. From `hard_crop_start_step`, half of each batch is hard crops.
    `input_size` and `logit_threshold` are stored for inference.
    """

    seed: int
    sources: dict[str, SourceConfig]
    real_beard_weight: float
    drawn_beard_weight: float
    labeller_commit: str
    base_commit: str
    encoder: str
    crop_size: int
    batch_size: int
    steps: int
    hard_crop_start_step: int
    learning_rate: float
    input_size: int
    logit_threshold: float


class Run(NamedTuple):
    """A recipe, the directory of its local inputs, and the directory that receives all intermediate files."""

    recipe: Recipe
    data_directory: Path
    directory: Path

    def get_path(self, stage: str, name: str, suffix: str) -> Path:
        """Return the path of the file that `stage` writes for the image or network `name`."""
        return self.directory / stage / f"{name}{suffix}"

    def load_released_network(self, commit: str) -> skinseg.Model:
        """Return the bundled `network` of this repository's `commit`."""
        if not (path := self.get_path("networks", commit, ".npz")).exists():
            write_bytes(path, subprocess.check_output(["git", "show", f"{commit}:skinseg/bundled/network.npz"]))
        return skinseg.load_model(path)


def load_recipe(path: Path) -> Recipe:
    """Return the recipe in the YAML file `path`. Raises pydantic's ValidationError for an unknown or missing key."""
    return Recipe.model_validate(yaml.safe_load(path.read_bytes()))
