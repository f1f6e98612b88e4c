"""The frozen DINOv2 encoder of `network-large`."""

import math

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

# The least common multiple of the patch size and the decoder's finest stride.
STRIDE = 28
_FEATURE_BLOCK_COUNT = 4


class _QuantisedLinear(nn.Module):
    """A linear layer whose matrix is int8 with a scale for each row. The decoder trains on the rounded weights."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        scale = (layer.weight.abs().amax(1, keepdim=True) / 127).clamp(min=1e-12)
        self.register_buffer("weight", (layer.weight / scale).round().to(torch.int8))
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", layer.bias.detach())

    def forward(self, tokens: Tensor) -> Tensor:
        # ONNX Runtime folds the product into one float32 matrix on loading.
        return functional.linear(tokens, self.weight.float() * self.weight_scale, self.bias)


class FrozenEncoder(nn.Module):
    """Maps a normalised image to the patch tokens after evenly spaced blocks, as `feature_width` channels.

    `name` is one of timm's DINOv2 models with registers, which is downloaded on first use.
    """

    positions: Tensor
    prefix: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        model = timm.create_model(name, pretrained=True).requires_grad_(False)
        for layer_name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear):
                model.set_submodule(layer_name, _QuantisedLinear(layer))
        self.patch_projection, self.blocks, self.norm = map(model.get_submodule, ("patch_embed.proj", "blocks", "norm"))
        positions = model.get_parameter("pos_embed").transpose(1, 2)
        self.register_buffer("positions", positions.unflatten(2, (math.isqrt(positions.shape[2]), -1)).contiguous())
        self.register_buffer(
            "prefix", torch.cat([model.get_parameter("cls_token"), model.get_parameter("reg_token")], 1)
        )
        self.feature_width = _FEATURE_BLOCK_COUNT * positions.shape[1]

    def forward(self, image: Tensor) -> Tensor:
        patches = self.patch_projection(image)
        # timm's antialiased resampling of the position embedding cannot be exported with dynamic sizes.
        patches = patches + functional.interpolate(self.positions, patches.shape[2:], mode="bilinear")
        tokens = torch.cat([self.prefix.expand(patches.shape[0], -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        blocks, features = list(self.blocks.children()), []
        for count, block in enumerate(blocks, 1):
            tokens = block(tokens)
            if count % (len(blocks) // _FEATURE_BLOCK_COUNT) == 0:
                features.append(
                    self.norm(tokens[:, self.prefix.shape[1] :]).transpose(1, 2).unflatten(2, patches.shape[2:])
                )
        return torch.cat(features, 1)
