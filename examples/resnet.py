"""ResNet-18 with its real weights, on real photos, in bf16, FP8 and int8.

    python -m examples.resnet

The model is plain NumPy, so called directly with f32 weights it is its own reference. It needs the
`huggingface_hub` and `scikit-image` packages, and downloads about 50 MB once.
"""

from importlib.resources import files
from itertools import product
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

import tpusim
from examples.distilgpt2_inputs import download
from tpusim import nn

Params = dict[str, Any]  # arrays, nested in dicts, lists and tuples

MODEL = "timm/resnet18.a1_in1k"
PHOTOS = (  # that ship with scikit-image
    "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png gravel.png "
    "hubble_deep_field.jpg motorcycle_left.png rocket.jpg"
)
CHIPS = {"bf16": "v5e", "e4m3": "v7", "int8": "v5e"}  # that multiply each format natively
SIZE, BATCH = 224, 10
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
STATISTICS = ("running_mean", "running_var", "weight", "bias")


def forward(model: Params, images: np.ndarray) -> np.ndarray:
    """The logits of images [batch, height, width, 3]."""
    x = nn.max_pool(nn.relu(_conv_bn(images, model["stem"], 2)), 3, stride=2, padding=1)
    for block in model["blocks"]:
        stride = 2 if "shortcut" in block else 1
        inner = _conv_bn(nn.relu(_conv_bn(x, block["first"], stride)), block["second"], 1)
        x = nn.relu(inner + (_conv_bn(x, block["shortcut"], 2) if stride == 2 else x))
    return x.mean(axis=(1, 2)) @ model["head"]["weight"].T + model["head"]["bias"]


def _conv_bn(x: np.ndarray, layer: Params, stride: int) -> np.ndarray:
    x = nn.conv(x, layer["filters"], stride=stride, padding=len(layer["filters"]) // 2)
    return nn.batch_norm(x, *layer["norm"])


def build(tensors: dict[str, np.ndarray]) -> Params:
    def layer(conv: str, norm: str) -> Params:
        filters = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        return {"filters": filters, "norm": tuple(tensors[f"{norm}.{name}"] for name in STATISTICS)}

    def block(at: str) -> Params:
        found = {"first": layer(f"{at}.conv1", f"{at}.bn1")}
        found["second"] = layer(f"{at}.conv2", f"{at}.bn2")
        if f"{at}.downsample.0.weight" in tensors:
            found["shortcut"] = layer(f"{at}.downsample.0", f"{at}.downsample.1")
        return found

    return {
        "stem": layer("conv1", "bn1"),
        "blocks": [block(f"layer{stage}.{i}") for stage, i in product((1, 2, 3, 4), (0, 1))],
        "head": {"weight": tensors["fc.weight"], "bias": tensors["fc.bias"]},
    }


def real_inputs() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The checkpoint, and ten views of each photo: five crops, each also mirrored."""
    views = []
    for name in PHOTOS.split():
        with (files("skimage") / "data" / name).open("rb") as stream:
            photo = Image.open(stream).convert("RGB")
        width, height = (side * 256 // min(photo.size) for side in photo.size)
        pixels = (np.asarray(photo.resize((width, height)), np.float32) / 255 - MEAN) / DEVIATION
        for down, across in ((0.5, 0.5), *product((0, 1), repeat=2)):
            top, left = int(down * (height - SIZE)), int(across * (width - SIZE))
            crop = pixels[top : top + SIZE, left : left + SIZE]
            views += crop, crop[:, ::-1]
    return load_file(download("model.safetensors", MODEL)), np.stack(views)


def predictions(
    tensors: dict[str, np.ndarray], images: np.ndarray, dtype: str
) -> tuple[np.ndarray, tpusim.Result | None]:
    """Each image's class, and the run of the last batch. NumPy runs f32, and a chip the others."""
    model, found, result = build(tensors), [], None
    for batch in np.split(images, len(images) // BATCH):
        if dtype in CHIPS:
            narrow = tpusim.quantize(forward, weights=dtype, activations=dtype)
            result = tpusim.run(narrow, model, batch, chip=CHIPS[dtype])
        found.append((result.output if result else forward(model, batch)).argmax(-1))
    return np.concatenate(found), result


def main() -> None:
    tensors, images = real_inputs()
    expected, _ = predictions(tensors, images, "f32")
    for dtype, chip in CHIPS.items():
        found, result = predictions(tensors, images, dtype)
        print(
            f"{dtype} on {chip}: {result.seconds * 1e3:.2f} ms for {BATCH} images, "
            f"{result.utilization:.0%} of peak, "
            f"top-1 agrees on {(found == expected).sum()} of {len(images)}"
        )


if __name__ == "__main__":
    main()
