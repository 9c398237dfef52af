"""Small sites of noisy coloured pictures, which even a random backbone tells apart."""

import numpy as np
from PIL import Image

from tests.imaging import writers
from wardround.protocol.replies import Failure
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_client.consent.policy import Policy

COLOURS = {"red": (170, 90, 90), "green": (90, 170, 90), "blue": (90, 90, 170), "grey": (120, 120, 120)}


def write_site(folder, patients, looks=None, seed=0):
    """`patients` is the training patients by label, and `looks` a label's colour where that is another's."""
    random = np.random.default_rng([seed, *folder.name.encode()])
    folder.mkdir(parents=True, exist_ok=True)
    rows = ["path,label,patient,split"]
    for label, count in patients.items():
        for index in range(count + 5):
            name = f"{folder.name}-{label}-{index}"
            colour = COLOURS[(looks or {}).get(label, label)] + random.normal(0, 8, 3)
            pixels = (colour + random.normal(0, 25, (32, 32, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{name}.png")
            rows.append(f"{name}.png,{label},{name},{'train' if index < count else 'test'}")
    (folder / "labels.csv").write_text("\n".join(rows))


def write_phantoms(folder, splits):
    """A DICOM series for each of the `splits`, in folders numbered from 0, labelled a and b by turns."""
    folder.mkdir(parents=True)
    rows = ["path,label,patient,split"]
    for index, split in enumerate(splits):
        voxels, affine = writers.phantom(degrees=3 * index, seed=index)
        writers.write_series(folder / str(index), writers.classic_series(voxels, affine))
        rows.append(f"{index},{'ab'[index % 2]},{index},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))


def write_study(folder, backbone, epochs=1):
    settings = f"name = 'colours'\nkind = 'image'\nsize_px = 32\nbackbone = '{backbone}'\n"
    (folder / "study.toml").write_text(f"{settings}[recipe]\nepochs = {epochs}\nmax_rank = 8\n")


def simulation_of(folder, state, level="standard"):
    return Simulation(read_data_folder(folder, None), state, Policy(level=level))


class Altered:
    """Real sites, whose replies pass through `alter(task, reply)`."""

    def __init__(self, sites, alter):
        self.sites, self.alter = sites, alter

    def ask(self, tasks):
        return [self.alter(task, reply) for task, reply in zip(tasks, self.sites.ask(tasks), strict=True)]


def offline(sites, when):
    return Altered(sites, lambda task, reply: Failure(code="site_offline") if when(task) else reply)


def favouring_merges(sites):
    """Sites that say of every new adapter that it helps."""

    def favour(task, reply):
        is_merge = reply.step == "comparison" and task.request.classifier.adapter != task.request.previous.adapter
        return reply.model_copy(update={"gain": 1.0, "squared_gain": 0.0}) if is_merge and reply.patients else reply

    return Altered(sites, favour)
