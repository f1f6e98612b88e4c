"""The architecture of `network-large`: frozen DINOv2 and a decoder that corrects the default network's skin logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from scripts.training.encoder import STRIDE, FrozenEncoder
from skinseg.core.model_output import NON_SKIN_PARTS
from skinseg.models.network.graph import STRIDE as BASE_STRIDE
from skinseg.models.network.training.architectures import ImageNormalisation, build_convolution

# The base network's logits are clipped to this, so that the decoder can overrule them.
MAX_BASE_LOGIT = 5.0


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_convolution(width, width, kernel, groups=width, relu=False),
            build_convolution(width, 2 * width),
            build_convolution(2 * width, width, relu=False),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


def _resize_like(features: Tensor, other: Tensor) -> Tensor:
    return functional.interpolate(features, other.shape[2:], mode="bilinear")


class Decoder(nn.Module):
    """Maps the image, the encoder's features and the base logits to skin logits at 1/2 and part logits at 1/4."""

    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.token_projection = nn.Sequential(
            build_convolution(feature_width, 192), build_convolution(192, 96), _ResidualBlock(96, 5)
        )
        # Patches are too coarse for edges, so the decoder also reads the image.
        self.half_stem = build_convolution(3, 15, 3, stride=2)
        self.quarter_stem = build_convolution(16, 32, 3, stride=2)
        self.eighth_stem = build_convolution(32, 48, 3, stride=2)
        self.coarse_fusion = nn.Sequential(build_convolution(96 + 48, 64), _ResidualBlock(64, 5))
        self.fine_fusion = nn.Sequential(
            build_convolution(64 + 32, 32), _ResidualBlock(32, 5), build_convolution(32, 32, 3)
        )
        # The skin's head predicts 2x2 subpixel corrections, and a factor on the base logits.
        self.skin_head, self.part_head = nn.Conv2d(32, 4 + 1, 1), nn.Conv2d(32, len(NON_SKIN_PARTS), 1)
        self.part_head.bias = nn.Parameter(torch.full((len(NON_SKIN_PARTS),), -3.0))

    def forward(self, image: Tensor, features: Tensor, base_logits: Tensor) -> tuple[Tensor, Tensor]:
        half = self.half_stem(image)
        base_logits = _resize_like(base_logits, half)
        quarter = self.quarter_stem(torch.cat([half, base_logits * (2 / MAX_BASE_LOGIT)], 1))
        merged = self.token_projection(features)
        for skip, fusion in ((self.eighth_stem(quarter), self.coarse_fusion), (quarter, self.fine_fusion)):
            merged = fusion(torch.cat([_resize_like(merged, skip), skip], 1))
        corrections, gate = self.skin_head(merged).split([4, 1], 1)
        skin = 2 * functional.pixel_shuffle(corrections, 2) + base_logits * _resize_like(gate.sigmoid(), half)
        return skin, 2 * self.part_head(merged) + 3


class LargeNetwork(nn.Module):
    """Maps (N, 3, H, W) RGB in [0, 255] to skin logits, face channels and part logits. H and W are multiples of 28.

    Only `decoder` is trained. The face channels are those of `base`.
    """

    def __init__(self, encoder: FrozenEncoder, base: nn.Module) -> None:
        super().__init__()
        self.normalisation, self.encoder, self.base = ImageNormalisation(), encoder, base.requires_grad_(False)
        self.decoder = Decoder(encoder.feature_width)

    def run_base(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the base network's clipped skin logits and its face channels for `image`."""
        size = [length // STRIDE * BASE_STRIDE for length in image.shape[2:]]
        logits, faces, *_ = self.base(functional.interpolate(image, size, mode="bilinear"))
        return logits.clamp(-MAX_BASE_LOGIT, MAX_BASE_LOGIT), faces

    def decode_logits(self, image: Tensor, base_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the skin logits and the part logits for `image`, given `base_logits`."""
        image = self.normalisation(image)
        return self.decoder(image, self.encoder(image), base_logits)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        base_logits, faces = self.run_base(image)
        skin, parts = self.decode_logits(image, base_logits)
        # Hair and clothes are mostly unlabelled on brows, eyes, lips and beards, so those take precedence.
        features, others = parts.split([4, 2], 1)
        return skin, faces, torch.cat([features, others.minimum(-features.amax(1, keepdim=True))], 1)
