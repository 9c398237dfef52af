"""Where an evaluation's files go. They name patients, so only their owner can read them."""

import json
from datetime import datetime
from pathlib import Path

from wardround.errors import InputError
from wardround.files import atomic_folder, write_atomically
from wardround.protocol.base import as_name
from wardround_client.local.evaluation import FolderEvaluation, Question
from wardround_client.state import SiteState

_REMEDY = "Name a new or empty folder with --to."


def folder_for(question: Question, site: SiteState, given: Path | None) -> Path:
    """Is asked before the work, so that none is lost to a folder that cannot be used."""
    name = f"{as_name(question.folders[0].resolve(), 'cases')}-{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = (given.expanduser() if given else site.evaluations / name).resolve()
    if any(folder.is_relative_to(labelled.resolve()) for labelled in question.folders):
        raise InputError(
            "folder_unusable", f"{folder} is inside a labelled folder, and would be read as cases.", _REMEDY
        )
    try:
        site.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_folder(folder):
            pass
        folder.rmdir()
    except OSError as error:
        raise _unusable(folder, error) from None
    return folder


def save(evaluation: FolderEvaluation, folder: Path, decimal_comma: bool) -> list[Path]:
    files = {
        "cases.csv": evaluation.sheet(decimal_comma),
        "figures.json": json.dumps(evaluation.as_json(), indent=2).encode(),
        **{name: plot.encode() for name, plot in evaluation.plots().items()},
    }
    try:
        with atomic_folder(folder) as partial:
            for name, content in files.items():
                write_atomically(partial / name, content)
    except OSError as error:
        raise _unusable(folder, error) from None
    return [folder / name for name in files]


def _unusable(folder: Path, error: OSError) -> InputError:
    return InputError("folder_unusable", f"Cannot make the folder {folder}: {error.strerror}.", _REMEDY)
