"""The paper's hybrids: a vote of colour models, compiled to one table."""

from typing import Annotated, ClassVar, Self

import cv2
import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from skinseg._typing import Array
from skinseg.core.lut import compute_lut_index
from skinseg.core.metrics import compute_counts_by_threshold, compute_loss
from skinseg.core.model_output import quantise_by_rank
from skinseg.models.fitting import ModelSettings, TrainingContext, TuningContext, TuningResult, coerce_to_list


class Settings(ModelSettings):
    members: Annotated[list[str], BeforeValidator(coerce_to_list), Field(min_length=1, max_length=127)]
    votes: Annotated[int, Field(ge=1)] | None = None
    tuning_keys: ClassVar[set[str]] = {"members", "votes"}

    @model_validator(mode="after")
    def _validate_votes(self) -> Self:
        if len(set(self.members)) < len(self.members):
            raise ValueError(f"a member is listed twice in {self.members}")
        if self.votes and self.votes > len(self.members):
            raise ValueError(f"votes is {self.votes}, but there are only {len(self.members)} members")
        return self

    def get_member_names(self) -> list[str]:
        return self.members


def train_model(settings: Settings, training: TrainingContext) -> dict[str, Array]:
    """Return no arrays for any `settings`, because a vote has no trained parameters."""
    return {}


def tune_model(settings: Settings, trained_arrays: dict[str, Array], tuning: TuningContext) -> TuningResult:
    """Return the lookup table that classifies a colour as skin if at least `settings.votes` of `tuning.members` do.

    The default is half of the members, rounded up.
    """
    member_count = len(tuning.members)
    required_votes = settings.votes or (member_count + 1) // 2
    vote_counts = np.zeros_like(tuning.members[0].arrays["table"])
    for member in tuning.members:
        vote_counts += member.arrays["table"] > 127
    scores_by_vote_count = np.zeros(256, np.uint8)
    scores_by_vote_count[: member_count + 1] = quantise_by_rank(
        np.arange(member_count + 1), required_votes - 1, np.ones(member_count + 1)
    )
    colour_counts = tuning.subset.colour_counts
    histograms = (
        np.bincount(vote_counts[compute_lut_index(colour_counts.codes)], pixel_counts, member_count + 1)
        for pixel_counts in (colour_counts.skin, colour_counts.non_skin)
    )
    loss = float(compute_loss(compute_counts_by_threshold(*histograms)[required_votes - 1], tuning.objective))
    table = cv2.LUT(vote_counts.reshape(4096, 4096), scores_by_vote_count).ravel()
    return TuningResult({"members": settings.members, "votes": required_votes}, {"table": table}, loss)
