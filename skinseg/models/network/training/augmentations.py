"""Random augmentation of skin appearance, lighting and camera response for a batch of training crops.

In all functions, `images` is (N, 3, H, W) and `skin` is (N, 1, H, W), both in [0, 1].
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional


def augment_images(
    images: Tensor, skin: Tensor, *, is_neutral_light: bool = False, probability_scale: float = 1
) -> Tensor:
    """Return a randomly augmented copy of `images`, whose skin mask is `skin`.

    `is_neutral_light` keeps the illumination near white, for close-ups in which colour is the main evidence of skin.
    `probability_scale` multiplies the probability of every augmentation except the camera simulation.
    """
    images = images.clone()
    augmentations = [
        (0.15 if is_neutral_light else 0.04, _add_blemishes),
        (0.22 if is_neutral_light else 0.07, _add_tattoos),
        (0.08, _add_skin_texture),
        (0.1, _darken_skin),
        (0.2 if is_neutral_light else 0.08, _add_skin_coloured_background),
        (0.15 if is_neutral_light else 0.03, _add_sunset_tint),
    ]
    if not is_neutral_light:
        augmentations += [
            (0.1, _add_shadows),
            (0.11, _simulate_very_dark_skin),
            (0.1, _add_coloured_light),
            (0.04, _simulate_backlight),
        ]
    for probability, augment in augmentations:
        if (selected := torch.rand(len(images)) < probability_scale * probability).any():
            images[selected] = augment(images[selected], skin[selected]).clamp(0, 1)
    return _simulate_camera(images, 0.0 if is_neutral_light else 1.0)


def _sample_bernoulli(images: Tensor, probability: float) -> Tensor:
    return (_sample_uniform(images, 0, 1) < probability).float()


def _sample_uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)


def _sample_normal(images: Tensor, deviation: float) -> Tensor:
    return images.new_empty(len(images), 3, 1, 1).normal_(0, deviation)


def _sample_smooth_noise(images: Tensor, grid_size: int) -> Tensor:
    """Return normal noise on a `grid_size` square grid, upsampled to `images`. Its standard deviation is about 0.7."""
    return functional.interpolate(
        images.new_empty(len(images), 1, grid_size, grid_size).normal_(), images.shape[2:], mode="bilinear"
    )


def _convert_to_grey(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _apply_box_blur(images: Tensor, kernel_size: int) -> Tensor:
    """Return `images` box-filtered by summing shifted copies, which is several times faster than pooling on a CPU."""
    height, width = images.shape[2:]
    padded, shifts = functional.pad(images, (kernel_size // 2,) * 4, "replicate"), range(1, kernel_size)
    rows = sum((padded[..., shift : shift + width] for shift in shifts), padded[..., :width])
    return sum((rows[:, :, shift : shift + height] for shift in shifts), rows[:, :, :height]) / kernel_size**2


def _dilate_mask(skin: Tensor, cell_size: int) -> Tensor:
    """Return `skin` max-pooled in cells of `cell_size`, so that an effect masked by it does not reveal the label."""
    return functional.interpolate(functional.max_pool2d(skin, cell_size), skin.shape[2:], mode="bilinear")


def _compute_skin_mean(images: Tensor, skin: Tensor) -> Tensor:
    weights = skin + 1e-4
    return (images * weights).sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True)


def _add_blemishes(images: Tensor, skin: Tensor) -> Tensor:
    """Add pen marks, freckles, moles, and red or pale patches to `skin` in `images`."""
    grid_size = int(torch.randint(12, 40, ()))
    lines = (1.6 - _sample_smooth_noise(images, grid_size).abs() / _sample_uniform(images, 0.06, 0.25)).clamp(0, 1)
    filled = (5 * _sample_smooth_noise(images, grid_size) - 3).clamp(0, 1)
    area = (4 * _sample_smooth_noise(images, 5)).clamp(0, 1)
    ink = torch.maximum(lines, filled) * area * _sample_bernoulli(images, 0.5)
    freckles = (_sample_smooth_noise(images, 3 * grid_size) - 0.7).clamp(0, 1) * _sample_bernoulli(images, 0.4)
    freckles += (4 * _sample_smooth_noise(images, grid_size // 2) - 3.5).clamp(0, 1.5) * _sample_bernoulli(images, 0.4)
    patches = (2 * _sample_smooth_noise(images, grid_size // 3)).clamp(0, 1) * _sample_uniform(images, -0.15, 0.3)
    brown, red = images.new_tensor([[0.3, 0.45, 0.55], [0.1, 1, 0.9]]).view(2, 1, 3, 1, 1)
    ink_depth = _sample_uniform(images, 0.4, 0.8) + _sample_normal(images, 0.12)
    return images * (1 - skin * (ink * ink_depth + freckles * brown + patches * red).clamp(max=0.9))


def _add_tattoos(images: Tensor, skin: Tensor) -> Tensor:
    """Multiply ink onto `skin` in `images`: line art and shading from another image, and outlined flat colours."""
    artwork = functional.avg_pool2d(images.roll(1, 0).flip(2), 2).repeat(1, 1, 2, 2)
    brightness = _convert_to_grey(artwork) + 0.02
    lines = ((1 - brightness / _apply_box_blur(brightness, 7)) * _sample_uniform(images, 2, 14) - 0.2).clamp(0, 1)
    darkness = 1 - brightness / brightness.mean((2, 3), keepdim=True)
    shading = (darkness * _sample_uniform(images, -0.5, 2.5).relu()).clamp(0, 1)
    ink = torch.lerp(torch.ones_like(images), (artwork / brightness).clamp(max=1) ** 3, _sample_bernoulli(images, 0.4))
    has_shapes, is_coloured = _sample_bernoulli(images, 0.6), _sample_bernoulli(images, 0.7)
    for grid_size in torch.randint(6, 36, (4,)).tolist():
        distance = (
            (_sample_smooth_noise(images, grid_size) - _sample_uniform(images, 0, 0.9)) * images.shape[3] / grid_size
        )
        grey = _sample_uniform(images, 0.2, 1)
        colour = torch.lerp(grey, _sample_uniform(images, 0.1, 1.1, 3).clamp(max=1), is_coloured)
        ink = torch.lerp(ink, colour, distance.clamp(0, 1) * has_shapes)
        lines = torch.maximum(lines, (_sample_uniform(images, 0.5, 2) - distance.abs()).clamp(0, 1) * has_shapes)
    opacity = _sample_uniform(images, 0.55, 0.9) + _sample_normal(images, 0.05)
    ink = ink * (1 - torch.maximum(lines, 0.7 * shading) * opacity)
    area = (12 * _sample_smooth_noise(images, 4) + _sample_uniform(images, -4, 6)).clamp(0, 1)
    return images * (1 - skin * area * (1 - ink))


def _add_skin_texture(images: Tensor, skin: Tensor) -> Tensor:
    """Amplify local contrast and add grain to `images`, to simulate pores, veins and wrinkles under hard light."""
    grey = _convert_to_grey(images) + 0.02
    grain = _sample_smooth_noise(images, int(torch.randint(40, 160, ()))) * _sample_uniform(images, 0, 0.16)
    local_contrast = (grey / _apply_box_blur(grey, 9)) ** _sample_uniform(images, 0.3, 1.8)
    return images * local_contrast * (grain * _dilate_mask(skin, 8)).exp()


def _add_shadows(images: Tensor, skin: Tensor) -> Tensor:
    """Add cast shadows to `images`, and deepen existing shading as hard light does."""
    shadow_mask = (_sample_smooth_noise(images, 4) * _sample_uniform(images, 3, 30) - 2).sigmoid()
    cast_shadow = shadow_mask * _sample_uniform(images, 0, 0.8)
    grey = _apply_box_blur(_convert_to_grey(images), 5) + 0.01
    shade = (grey / _compute_skin_mean(grey, skin)).clamp(0.4, 1) ** _sample_uniform(images, 0, 2.2)
    return images * (1 - cast_shadow) * shade


def _darken_skin(images: Tensor, skin: Tensor) -> Tensor:
    """Darken `skin` in `images`, highlights least, because the training images underrepresent dark skin."""
    return images ** (1 + skin * _sample_uniform(images, 0.0, 0.9)) * (1 - skin * _sample_uniform(images, 0.1, 0.5))


def _simulate_very_dark_skin(images: Tensor, skin: Tensor) -> Tensor:
    """Return `images` with `skin` rendered as very dark skin: low saturation, with specular highlights."""
    grey = _convert_to_grey(images) + 0.01
    relative_brightness = grey / _compute_skin_mean(grey, skin)
    pores = _sample_smooth_noise(images, int(torch.randint(80, 200, ())))
    pores *= _sample_uniform(images, -0.1, 0.35).clamp(min=0)
    specular = (grey / _apply_box_blur(grey, 5)) ** _sample_uniform(images, 0, 2) * pores.exp()
    shade = (_sample_smooth_noise(images, 5) * _sample_uniform(images, 0, 0.9)).exp()
    # Darken the skin's edges where the background is bright.
    background_brightness = _apply_box_blur(functional.avg_pool2d((grey - 0.3).clamp(min=0) * (1 - skin), 4), 7)
    background_brightness = functional.interpolate(background_brightness, skin.shape[2:], mode="bilinear")
    shade *= (background_brightness * _sample_uniform(images, -14, 5).clamp(max=0)).exp()
    brightness = _sample_uniform(images, 0.05, 0.22) * relative_brightness ** _sample_uniform(images, 1.3, 4)
    brightness = torch.tanh(brightness * specular * shade)
    tint = torch.lerp(torch.ones_like(images), images / grey, _sample_uniform(images, -0.6, 1).clamp(min=0))
    blend_weight = torch.maximum(_apply_box_blur(skin, 3), _dilate_mask(skin, 8) * _sample_bernoulli(skin, 0.5))
    blend_weight = torch.lerp(blend_weight, torch.ones_like(skin), _sample_bernoulli(skin, 0.2))
    return torch.lerp(images, brightness * tint, blend_weight)


def _add_coloured_light(images: Tensor, skin: Tensor) -> Tensor:
    """Illuminate `images` with two lights of random saturated colours."""
    light_colours = [_sample_uniform(images, 0.15, 1, 3) ** 3 for _ in range(2)]
    first_colour, second_colour = (colour / colour.amax(1, keepdim=True) for colour in light_colours)
    desaturated = torch.lerp(images, _convert_to_grey(images), _sample_uniform(images, 0, 1))
    reflectance = desaturated ** _sample_uniform(images, 0.9, 1.8)
    light = torch.lerp(first_colour, second_colour, (2 * _sample_smooth_noise(images, 3)).sigmoid())
    return reflectance * light * _sample_uniform(images, 0.8, 1.6)


def _simulate_backlight(images: Tensor, skin: Tensor) -> Tensor:
    """Underexpose `skin` and other dark regions of `images`, and overexpose the bright background."""
    grey = _convert_to_grey(images)
    highlight_weight = (12 * (grey - _sample_uniform(images, 0.4, 0.75))).sigmoid() * (1 - _apply_box_blur(skin, 3))
    shade = torch.lerp(images, grey, _sample_uniform(images, 0, 0.7)) * _sample_uniform(images, 0.12, 0.4)
    return torch.lerp(shade, images * 1.3, highlight_weight)


def _add_skin_coloured_background(images: Tensor, skin: Tensor) -> Tensor:
    """Give random regions of `images` outside `skin` a skin colour, to simulate tan cloth, wood and sand."""
    recoloured = apply_skin_colour(images)
    return torch.lerp(images, recoloured, (3 * _sample_smooth_noise(images, 3) + 1).clamp(0, 1) * (1 - skin))


def _add_sunset_tint(images: Tensor, skin: Tensor) -> Tensor:
    """Tint the bright background of `images` with the peach to mauve colours of an evening sky."""
    peach, mauve = images.new_tensor([[1, 0.76, 0.62], [1, 0.84, 0.95]]).view(2, 1, 3, 1, 1)
    mauve_fraction = (_sample_uniform(images, -1.5, 2.5) + 1.5 * _sample_smooth_noise(images, 3)).sigmoid()
    tint = torch.lerp(peach, mauve, mauve_fraction)
    grey = _convert_to_grey(images) ** _sample_uniform(images, 0.6, 1.3)
    blend_weight = (_sample_uniform(images, 0.5, 1) * (2.5 * grey - 0.4).clamp(0, 1)) * (1 - _dilate_mask(skin, 8))
    return torch.lerp(images, grey * tint * _sample_uniform(images, 0.9, 1.25), blend_weight)


def apply_skin_colour(images: Tensor) -> Tensor:
    """Return `images` with their shading preserved and their colour replaced by a random skin colour."""
    yellow, pink = images.new_tensor([[0.75, -0.1, -0.95], [0.75, -0.45, -0.3]]).view(2, 1, 3, 1, 1)
    warmth = _sample_uniform(images, 0.08, 0.4) * torch.lerp(yellow, pink, _sample_uniform(images, 0, 1))
    shade = _convert_to_grey(images) / (_convert_to_grey(images).mean((2, 3), keepdim=True) + 0.01)
    return (shade ** _sample_uniform(images, 0.4, 1) * _sample_uniform(images, 0.3, 0.75) * warmth.exp()).clamp(0, 1)


def _simulate_camera(images: Tensor, extreme_rate: float) -> Tensor:
    """Randomise saturation, white balance, exposure, gamma, contrast, sharpness and noise.

    `extreme_rate` multiplies the probabilities of monochrome, a strong colour cast and underexposure.
    """
    sample_bernoulli, sample_uniform = partial(_sample_bernoulli, images), partial(_sample_uniform, images)
    is_monochrome = sample_bernoulli(0.1 * extreme_rate)
    saturation = (1 + sample_bernoulli(0.6) * sample_uniform(-0.45, 0.4)) * (1 - is_monochrome)
    images = torch.lerp(_convert_to_grey(images), images, saturation)
    colour_cast = _sample_normal(images, 0.04) + sample_bernoulli(0.1 * extreme_rate) * _sample_normal(images, 0.25)
    # Most monochrome crops stay neutral; the rest get a tint such as sepia.
    colour_cast *= 1 - is_monochrome * sample_bernoulli(0.7)
    exposure = sample_bernoulli(0.6) * sample_uniform(-0.4, 0.35)
    exposure += sample_bernoulli(0.08 * extreme_rate) * sample_uniform(-1.2, 0)
    gain = (colour_cast + exposure).exp() * (sample_bernoulli(0.25) * 0.4 * _sample_smooth_noise(images, 3)).exp()
    gamma = (sample_bernoulli(0.6) * sample_uniform(-0.4, 0.4)).exp()
    images = images.mul_(gain).clamp_(1e-4, 1).log_().mul_(gamma).exp_()
    images = torch.lerp(images, sample_uniform(0.2, 0.9), sample_bernoulli(0.12) * sample_uniform(0, 0.35))
    # A positive weight blurs. A negative weight sharpens, like downscaling a large image.
    images = torch.lerp(images, _apply_box_blur(images, 3), sample_bernoulli(0.4) * sample_uniform(-1, 1))
    return images.addcmul_(torch.randn_like(images[:1]), sample_bernoulli(0.25) * sample_uniform(0, 0.03)).clamp_(0, 1)
