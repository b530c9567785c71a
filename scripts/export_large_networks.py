"""Export three ImageNet classifiers from Hugging Face to ONNX, with sample photographs as inputs.

    pip install torch timm transformers onnxscript scikit-image scikit-learn
    python scripts/export_large_networks.py DIR

The ResNets take --normalise imagenet, and the ViT --normalise half. benchmarks/large_networks.py times them.
"""

import argparse
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from transformers import ViTForImageClassification

INPUT_SIDE = 224


class LogitsWrapper(torch.nn.Module):
    """Wraps a Transformers classifier so that it returns only its logits tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).logits


MODEL_LOADERS = {
    "resnet18": lambda: timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True),
    "resnet50": lambda: timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True),
    "vit_b16": lambda: LogitsWrapper(
        ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", use_kernels=False)
    ),
}


def main() -> None:
    """Write the ONNX networks and a `photos` subdirectory to the directory given on the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    (directory / "photos").mkdir(parents=True, exist_ok=True)
    photos = {name: getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")}
    photos |= {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}
    for name, pixels in photos.items():
        ImageOps.fit(Image.fromarray(pixels), (INPUT_SIDE, INPUT_SIDE)).save(directory / "photos" / f"{name}.png")
    for name, load_model in MODEL_LOADERS.items():
        torch.onnx.export(
            load_model().eval(),
            (torch.zeros(1, 3, INPUT_SIDE, INPUT_SIDE),),
            directory / f"{name}.onnx",
            external_data=False,
        )


if __name__ == "__main__":
    main()
