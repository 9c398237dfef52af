"""All that the service needs from torch.

Import this where it is used: the service then listens before torch has loaded, and threads that need torch
at the same moment wait for one import instead of entering it from different ends.
"""

from wardround.model.predictor import Predictor
from wardround.model.vit.backbone import files_in, pin_backbone, pinned_folder
from wardround_server.rounds.evaluation import evaluate
from wardround_server.rounds.rebuild import rebuild
from wardround_server.rounds.run import run_round
from wardround_server.rounds.stored import read_contributions
from wardround_server.rounds.thresholds import fit_again, with_thresholds

__all__ = [
    "Predictor",
    "evaluate",
    "files_in",
    "fit_again",
    "pin_backbone",
    "pinned_folder",
    "read_contributions",
    "rebuild",
    "run_round",
    "with_thresholds",
]
