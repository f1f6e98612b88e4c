"""The architecture of `network`. Its attribute names are the tensor names in stored networks."""

import logging
from collections.abc import Sequence

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional


def build_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 1, *, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    """Return a padded `nn.Conv2d` with these parameters, followed by batch normalisation and, if `relu`, a ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), *([nn.ReLU(inplace=True)] if relu else []))


class ImageNormalisation(nn.Module):
    """Converts RGB in [0, 255] to the input range of an encoder. `mean` and `std` are in [0, 1]."""

    gain: Tensor | None
    offset: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_DEFAULT_MEAN, std: Sequence[float] = IMAGENET_DEFAULT_STD
    ) -> None:
        super().__init__()
        means, deviations = torch.tensor([mean, std]).view(2, 1, 3, 1, 1)
        self.register_buffer("gain", 1 / (255 * deviations), persistent=False)
        self.register_buffer("offset", -means / deviations, persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return (image if self.gain is None else image * self.gain) + self.offset


# Loading replaces every kernel of `FaceBranch`, which also sets its channel counts.
_PLACEHOLDER_WIDTH = 32


def upsample_features_2x(features: Tensor) -> Tensor:
    """Return the (N, C, H, W) `features` upsampled bilinearly by a factor of 2."""
    # Autocast would interpolate in float32, which doubles the memory traffic of the whole decoder.
    with torch.autocast(features.device.type, enabled=False):
        return functional.interpolate(features, scale_factor=2.0, mode="bilinear")


def _build_block() -> nn.Sequential:
    depthwise = nn.Conv2d(_PLACEHOLDER_WIDTH, _PLACEHOLDER_WIDTH, 5, padding=2, groups=_PLACEHOLDER_WIDTH)
    return nn.Sequential(depthwise, nn.Conv2d(_PLACEHOLDER_WIDTH, _PLACEHOLDER_WIDTH, 1), nn.ReLU(inplace=True))


class FaceBranch(nn.Module):
    """Maps the encoder's and the decoder's levels at 1/4, 1/8 and 1/16 to two outputs at 1/4.

    `holes` has the logits of eyes, brows or lips, and those of a beard, each as 2x2 subpixels. `faces` has the channels
    of `FaceMaps`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.from_encoder = nn.ModuleList(
            nn.Conv2d(_PLACEHOLDER_WIDTH, _PLACEHOLDER_WIDTH, 1, bias=False) for _ in range(3)
        )
        self.from_decoder = nn.ModuleList(nn.Conv2d(_PLACEHOLDER_WIDTH, _PLACEHOLDER_WIDTH, 1) for _ in range(3))
        self.blocks = nn.ModuleList([_build_block(), _build_block(), nn.Sequential(_build_block(), _build_block())])
        self.holes, self.faces = nn.Conv2d(_PLACEHOLDER_WIDTH, 2 * 4, 1), nn.Conv2d(_PLACEHOLDER_WIDTH, 3, 1)

    def forward(self, encoded: list[Tensor], decoded: list[Tensor]) -> tuple[Tensor, Tensor]:
        merged = None
        for level in (2, 1, 0):
            # In this order, ONNX Runtime folds each sum into a convolution.
            lateral = self.from_encoder[level](encoded[level])
            lateral = lateral if merged is None else lateral + upsample_features_2x(merged)
            merged = self.blocks[level](functional.relu(self.from_decoder[level](decoded[level]) + lateral))
        return self.holes(merged), self.faces(merged)


# Channel counts at 1/2 to 1/32 of the input size. ONNX Runtime's convolutions process blocks of 16 channels.
_DECODER_WIDTHS = (16, 32, 48, 64, 96)


class Student(nn.Module):
    """Maps (N, 3, H, W) RGB in [0, 255] to skin logits and, if it has a `FaceBranch`, the face channels.

    H and W are multiples of 32. The logits have the input's size, or half of it if `head` has one channel.
    """

    def __init__(self, encoder: str, *, pretrained: bool) -> None:
        super().__init__()
        # timm logs the classifier weights that a feature extractor does not load.
        logging.getLogger("timm").setLevel(logging.ERROR)
        self.encoder = timm.create_model(encoder, pretrained=pretrained, features_only=True)
        data_config = resolve_model_data_config(self.encoder)
        self.normalise = ImageNormalisation(data_config["mean"], data_config["std"])
        stages: nn.Sequential = self.encoder.blocks  # type: ignore[assignment]
        # Unless it downsamples, the last stage only widens the features for a classifier.
        if all(layer.stride == (1, 1) for layer in stages[-1].modules() if isinstance(layer, nn.Conv2d)):
            stages[-1] = nn.Identity()
        with torch.no_grad():
            levels = self.encoder.eval()(torch.zeros(1, 3, 64, 64))
        if [level.shape[2] for level in levels] != [32, 16, 8, 4, 2]:
            raise ValueError("the encoder must return feature maps at 1/2 to 1/32 of the input size")
        self.laterals = nn.ModuleList(map(build_convolution, [level.shape[1] for level in levels], _DECODER_WIDTHS))
        self.mixers = nn.ModuleList(
            nn.Sequential(
                build_convolution(width, width, 3 if level < 2 else 5, groups=width),
                build_convolution(width, _DECODER_WIDTHS[max(level - 1, 0)]),
            )
            for level, width in enumerate(_DECODER_WIDTHS)
        )
        self.head = nn.Conv2d(_DECODER_WIDTHS[0], 4, 1)
        self.face_branch: FaceBranch | None = None

    def match_stored_structure(self, tensors: dict[str, Tensor]) -> None:
        """Add and remove modules to match the named `tensors` of a stored graph, and take its input normalisation."""
        if any(name.startswith("face_branch.") for name in tensors):
            self.face_branch = FaceBranch()
        for name, _ in list(self.named_modules()):
            # Pruning removed some squeeze-and-excitation gates.
            if name.endswith(".se") and f"{name}.conv_reduce.weight" not in tensors:
                self.set_submodule(name, nn.Identity())
        # Without a stored gain, it is folded into the first convolution.
        self.normalise.gain, self.normalise.offset = tensors.get("normalise.gain"), tensors["normalise.offset"]

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        levels = self.encoder(self.normalise(image))
        merged = self.mixers[-1](self.laterals[-1](levels[-1]))
        decoded: list[Tensor] = []
        for level in reversed(range(len(levels) - 1)):
            decoded.insert(0, upsample_features_2x(merged) + self.laterals[level](levels[level]))
            merged = self.mixers[level](decoded[0])
        skin, is_full_size = self.head(merged), self.head.out_channels > 1
        if is_full_size:
            skin = functional.pixel_shuffle(skin, 2)
        if not self.face_branch:
            return (skin,)
        holes, faces = self.face_branch(levels[1:4], decoded[1:4])
        not_hole = functional.pixel_shuffle(-torch.maximum(holes[:, :4], holes[:, 4:]), 2)
        return torch.minimum(skin, upsample_features_2x(not_hole) if is_full_size else not_hole), faces
