"""Prepares photographs of ImageNet's classes for benches.repairs: python -m benches.labelled_photos DATASET FOLDER

DATASET has images.csv and images/ of the NIPS 2017 adversarial competition's development set: 1,000 unaltered
photographs from Flickr, with ImageNet's labels.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

SIDES = {"crops": 224, "detr": 320}


def main(dataset, folder):
    with (dataset / "images.csv").open(encoding="utf-8") as file:
        labels = {row["ImageId"]: int(row["TrueLabel"]) - 1 for row in csv.DictReader(file)}  # its 0 is "background"
    for part in SIDES:
        (folder / part).mkdir(parents=True, exist_ok=True)
    names = sorted(labels)  # they are hashes, so the order is as good as random
    for name in names:
        image = Image.open(dataset / "images" / f"{name}.png").convert("RGB")
        for part, side in SIDES.items():
            image.resize((side, side)).save(folder / part / f"{name}.png")
    np.save(folder / "labels.npy", [labels[name] for name in names])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
