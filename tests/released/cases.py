"""The folders of the stored sites. Their approvals pin every pixel, so what this writes must never change.

`RandomState` is the generator whose stream NumPy promises to keep.
"""

import numpy as np
from PIL import Image

LABELS = ("smooth", "grainy", "coarse")
_SPLITS = ["train"] * 40 + ["val"] * 12 + ["test"] * 8
_SITES = {"north": (1, LABELS[:2]), "south": (2, LABELS), "west": (3, LABELS)}


def write_picture(path, label, random):
    """Noise on a random colour. The label is the strength of the noise."""
    pixels = random.normal(random.uniform(90, 160, 3), 12 + 25 * LABELS.index(label), (32, 32, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def write_site(folder, site):
    seed, labels = _SITES[site]
    random = np.random.RandomState(seed)
    folder.mkdir(parents=True)
    rows = ["path,label,patient,split"]
    for label in labels:
        for split in _SPLITS:
            name = f"{site}-{len(rows)}"
            write_picture(folder / f"{name}.png", label, random)
            rows.append(f"{name}.png,{label},{name},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder
