"""Options that several commands share."""

import math
from typing import Any

import click

from skinseg.core.options import MAX_MEGAPIXELS, OPTION_RANGES


class FiniteFloatRange(click.FloatRange):
    """A FloatRange that also rejects NaN, which its bounds checks accept."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


model_option = click.option(
    "--model",
    "-m",
    metavar="M",
    help="Use this model: network (the default), network-large, bayes, paper or FILE.npz[:NAME].",
)
threshold_option = click.option(
    "--threshold",
    type=FiniteFloatRange(*OPTION_RANGES["threshold"]),
    default=0.5,
    metavar="T",
    help="Classify a pixel as skin if its score is above this value. The default is 0.5.",
)
detail_option = click.option(
    "--detail",
    type=FiniteFloatRange(*OPTION_RANGES["detail"]),
    default=1.0,
    help="Scale the network's input size by this factor. "
    "A value of 2 finds smaller faces but takes four times as long.",
)
max_megapixels_option = click.option(
    "--max-megapixels",
    type=FiniteFloatRange(0, min_open=True),
    default=MAX_MEGAPIXELS,
    help=f"Reject images and frames that are larger than this. The default is {MAX_MEGAPIXELS:g}.",
)
overrides_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a config key, as in split.seed=1. The option can be repeated.",
)
