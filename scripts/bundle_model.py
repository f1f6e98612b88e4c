"""Copy the tuned colour model MODEL into the package as the bundled model NAME."""

import os

import click

from skinseg.io.artifacts import write_artifact
from skinseg.models.model_files import BUNDLED_DIRECTORY, find_model

_METADATA_BY_NAME = {
    "bayes": {
        "about": "colour only: the fast one",
        "credit": "model-labelled photos from COCO (Lin et al., 2014), FairFace (Karkkainen and Joo, 2021) and Flickr",
    },
    "paper": {"about": "colour only: the paper's -HSV vote", "credit": "Clothing Co-Parsing (Yang, Luo and Lin, 2014)"},
}


@click.command(help=__doc__)
@click.argument("model")
@click.argument("name", type=click.Choice(list(_METADATA_BY_NAME)))
def main(model: str, name: str) -> None:
    """Bundle the lookup table of `model` as `name`."""
    artifact, stored_name = find_model(model)
    metadata = {
        "stage": "tune",
        "config": artifact.meta["config"],
        "models": {name: artifact.meta["models"][stored_name] | _METADATA_BY_NAME[name]},
    }
    # Inference needs only the lookup table, so the histograms are not copied.
    arrays = {f"{name}/table": artifact.read_array(f"{stored_name}/table")}
    write_artifact(os.path.join(BUNDLED_DIRECTORY, f"{name}.npz"), metadata, arrays, compression_level=9)


if __name__ == "__main__":
    main()
