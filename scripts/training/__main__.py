"""Rebuild the bundled `network-large` from public inputs. A rerun resumes."""

from pathlib import Path

import click
import cv2

from scripts.training.bundling import bundle_network
from scripts.training.config import DEFAULT_RECIPE, Run, load_recipe
from scripts.training.decoder_training import train_decoder
from scripts.training.face_detection import detect_faces
from scripts.training.images import cache_images
from scripts.training.partial_labels import fit_face_meshes, write_partial_labels
from skinseg.exceptions import SkinsegError


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("run_directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--recipe", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=DEFAULT_RECIPE)
def main(data_directory: Path, run_directory: Path, recipe: Path) -> None:
    """Train and bundle the network of `recipe` from `data_directory`, with intermediate files in `run_directory`."""
    # Images are processed on parallel threads already.
    cv2.setNumThreads(1)
    run = Run(load_recipe(recipe), data_directory, run_directory)
    try:
        for prepare in (cache_images, detect_faces, fit_face_meshes, write_partial_labels):
            prepare(run)
        bundle_network(run.recipe, train_decoder(run))
    except SkinsegError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
