import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.end_to_end.commands import Background, wardround

COLOURS = {"red": (190, 70, 70), "green": (70, 190, 70), "blue": (70, 70, 190)}


def write_site(folder, labels, rng):
    folder.mkdir(parents=True)
    rows = ["front,side,label,patient,split"]
    for label in labels:
        for index, split in enumerate(["train"] * 10 + ["val"] * 3 + ["test"] * 3):
            files = [f"SECRET-FILE-{label}-{index}-{view}.png" for view in ("front", "side")]
            for file in files:
                pixels = rng.normal(COLOURS[label], 30, (32, 32, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / file)
            rows.append(",".join([*files, label, f"SECRET-PATIENT-{folder.name}-{label}-{index}", split]))
    (folder / "labels.csv").write_text("\n".join(rows))


@pytest.fixture(scope="session")
def data(tmp_path_factory, tiny_backbone):
    """Two sites; the second brings a new class. Every path and patient id holds the word SECRET."""
    folder, rng = tmp_path_factory.mktemp("SECRET-FOLDER"), np.random.default_rng(0)
    write_site(folder / "north", ["green", "red"], rng)
    write_site(folder / "south", ["blue", "green", "red"], rng)
    settings = {"name": "colours", "kind": "image", "inputs": ["front", "side"], "size_px": 32}
    settings |= {"backbone": str(tiny_backbone), "recipe.epochs": 2, "recipe.max_rank": 8}
    (folder / "study.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()))
    return folder


@pytest.fixture(scope="session")
def simulated_model(data, tmp_path_factory):
    done = wardround("simulate", data, "--state", tmp_path_factory.mktemp("simulation"), "--json")
    return Path(json.loads(done.stdout)["model"])


@pytest.fixture(scope="module")
def background(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("logs"), []

    def start(*arguments):
        started.append(Background(folder / f"{len(started)}-{arguments[0]}.log", *arguments))
        return started[-1]

    yield start
    for each in reversed(started):
        each.end()
