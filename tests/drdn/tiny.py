"""A DRDN network so small that a round takes a moment."""

import json

import torch

from wardround.learning.drdn.learner import Decoder, Learner
from wardround.model.drdn.network import empty_network
from wardround.protocol.study import Study

TINY = {"depth": 2, "width": 16, "heads": 2, "patch_px": 16, "epochs": 6, "batch_size": 16, "learning_rate": 0.01}
TINY |= {"exemplars": 12, "balancing_epochs": 2}


def study_of(inputs=("path",), **drdn):
    return Study(name="colours", kind="image", inputs=inputs, size_px=32, method="drdn", drdn=TINY | drdn)


def write_study(folder, kind="image", **drdn):
    settings = {"name": "colours", "kind": kind, "size_px": 32, "method": "drdn"}
    settings |= {f"drdn.{name}": value for name, value in (TINY | drdn).items()}
    (folder / "study.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def learner_of(study, *tasks, is_open=False):
    """About to learn the last of `tasks`, which are lists of label ids. Like a site, it gets the network unfrozen."""
    network, decoder, generator = empty_network(study), Decoder(study.drdn, study.size_px), seeded()
    network.draw_backbone(generator)
    decoder.draw(generator)
    for label_ids in tasks:
        learner = Learner(network.requires_grad_(), decoder, label_ids, is_open, generator)
    return learner


def random_pixels(cases, inputs=1, views=1, seed=0):
    return torch.randint(256, (cases, inputs, views, 3, 32, 32), dtype=torch.uint8, generator=seeded(seed))
