"""Score a ViT on Imagenette before and after `patch_attention`.

Usage: python score_patched_vit.py IMAGENETTE/val SIZE IMAGES_PER_CLASS
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import mmveca

NAME = "google/vit-base-patch16-224"
IMAGENET_LABELS = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]  # of the sorted directories


@torch.inference_mode()
def predict_labels(model, paths, size):
    processor = AutoImageProcessor.from_pretrained(NAME, size=dict(height=size, width=size))
    labels = []
    for path in paths:
        inputs = processor(Image.open(path).convert("RGB"), return_tensors="pt")
        labels.append(model(**inputs, interpolate_pos_encoding=True).logits.argmax())
    return torch.stack(labels)


def main(root, size, images_per_class):
    paths = []
    labels = []
    for directory, label in zip(sorted(root.glob("n*")), IMAGENET_LABELS, strict=True):
        class_paths = sorted(directory.iterdir())[:images_per_class]
        paths += class_paths
        labels += [label] * len(class_paths)
    model = AutoModelForImageClassification.from_pretrained(NAME)
    dense = predict_labels(model, paths, size)
    mmveca.patch_attention(model, cores=64)
    gathered = predict_labels(model, paths, size)
    print(f"dense: {(dense == torch.tensor(labels)).float().mean():.1%}")
    print(f"gathered: {(gathered == torch.tensor(labels)).float().mean():.1%}")
    print(f"same prediction: {(gathered == dense).float().mean():.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
