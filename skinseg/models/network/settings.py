"""The config keys of the `network` model type."""

from typing import Annotated

from pydantic import Field

from skinseg.models.fitting import ModelSettings

FROM_IMAGENET = "imagenet"


class Settings(ModelSettings):
    """The defaults fine-tune the bundled weights in a few minutes on two cores."""

    init: str = "network"
    encoder: str = "mobilenetv3_large_100.ra_in1k"
    size: Annotated[int, Field(ge=64, le=2048)] | None = None
    crop: Annotated[int, Field(ge=64, le=2048, multiple_of=32)] = 256
    steps: Annotated[int, Field(ge=0)] = 400
    batch: Annotated[int, Field(ge=2)] = 8
    learning_rate: Annotated[float, Field(gt=0)] = 2e-4
    remember: Annotated[float, Field(ge=0)] = 1.0
    folder_weights: dict[str, Annotated[float, Field(gt=0)]] = {}
    seed: Annotated[int, Field(ge=0)] = 0

    def get_initial_model(self) -> str | None:
        return None if self.init == FROM_IMAGENET else self.init
