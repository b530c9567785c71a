"""Compute LPIPS on VGG-16: d(x, y) = sum_l mean_hw sum_c w_lc (f_lc(x) - f_lc(y))^2.

f are VGG-16's features, normalised to unit length over the channels. The linear heads w are read from the `lpips`
package, which is not imported because it would download its own VGG through torchvision.
"""

import hashlib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import safe_open
from torch.nn import functional

# The indices of the convolution layers in VGG-16's `features` module.
_CONV_INDICES_BY_BLOCK = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

# The heads are in a format from before torch 1.6, which torch now loads only by unpickling it.
# The file is therefore verified by its hash, and each head is read at a fixed (byte offset, float count).
_HEADS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
_HEAD_LOCATIONS = ((6001, 64), (5481, 128), (6265, 256), (3425, 512), (1369, 512))


def _load_heads() -> list[torch.Tensor]:
    """Return the five linear heads, each of shape [1, C, 1, 1]. Raise ValueError if the file's hash is unexpected."""
    path = Path(str(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")))
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != _HEADS_SHA256:
        raise ValueError(
            f"{path} does not contain the heads of LPIPS 0.1. Run pip install --force-reinstall lpips==0.1.4"
        )
    return [
        torch.tensor(np.frombuffer(content, "<f4", count, offset)).view(1, -1, 1, 1)
        for offset, count in _HEAD_LOCATIONS
    ]


class VggDistance:
    """LPIPS with VGG-16 weights from the Hugging Face `repository`, on images resized to `input_side` pixels."""

    def __init__(self, repository: str, input_side: int) -> None:
        self._heads = _load_heads()
        with safe_open(hf_hub_download(repository, "model.safetensors"), "pt") as file:
            self._blocks = [
                [
                    [file.get_tensor(f"features.{index}.{parameter}") for parameter in ("weight", "bias")]
                    for index in block
                ]
                for block in _CONV_INDICES_BY_BLOCK
            ]
        self._side = input_side
        self._clean: Image.Image | None = None
        self._clean_features: list[torch.Tensor] = []

    def __call__(self, clean: Image.Image, perturbed: Image.Image) -> float:
        """Return the LPIPS distance between `clean` and `perturbed`, caching the features of the last `clean`."""
        if clean != self._clean:
            self._clean, self._clean_features = clean, self._extract_features(clean)
        layers = zip(self._heads, self._clean_features, self._extract_features(perturbed), strict=True)
        return sum(float((w * (f - g) ** 2).sum(dim=1).mean()) for w, f, g in layers)

    def _extract_features(self, image: Image.Image) -> list[torch.Tensor]:
        """Return the unit-length features of `image` after each VGG block, each of shape [1, C, H, W]."""
        pixel_values = np.asarray(image.convert("RGB").resize((self._side, self._side), Image.Resampling.BILINEAR))
        x = torch.from_numpy((pixel_values.astype(np.float32) / 255 - _MEAN) / _STD).permute(2, 0, 1)[None]
        features: list[torch.Tensor] = []
        for block in self._blocks:
            x = functional.max_pool2d(x, 2) if features else x
            for weight, bias in block:
                x = functional.conv2d(x, weight, bias, padding=1).relu_()
            features.append(x / (x.norm(dim=1, keepdim=True) + 1e-10))
        return features
