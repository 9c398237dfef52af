"""Runs a study's rounds again from nothing. Only then is there no trace of a site that later ones trained against."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from wardround.errors import RoundError
from wardround.files import atomic_folder, write_atomically
from wardround.model.version import MANIFEST_FILE, read_manifest
from wardround.protocol.domains import DomainRef
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import StudyState
from wardround_server.rounds.failures import explain
from wardround_server.rounds.roster import Sites
from wardround_server.rounds.run import run_round


def rebuild(
    study: StudyState, number: int, history: Sequence[Sequence[DomainRef]], sites: Sites, folder: Path
) -> Manifest:
    """One version from the arrivals of each round in `history`. It resumes from the stages kept beside `folder`."""
    if folder.exists():
        return read_manifest(folder)
    stages = folder.with_name(f"{folder.name}.rebuild")
    published = None
    notes = []
    arrivals: list[DomainRef] = []
    for index, arriving in enumerate(history):
        stage = stages / str(index)
        arrivals = [*arrivals, *arriving]
        try:
            manifest = run_round(study, number, arrivals, sites, published, stage)
        except RoundError as error:
            # The domain that brought the second class has left, so these wait for the next.
            if error.code == "too_few_classes" and index + 1 < len(history):
                continue
            raise
        _require_everyone(manifest)
        if manifest.verdict.accepted:
            published = stage
        else:
            notes.append(f"Left out: {', '.join(each.id for each in arrivals)}. {manifest.verdict.reason}")
        arrivals = []
    manifest = read_manifest(published or stage)
    if manifest.verdict.training:
        notes.append(manifest.verdict.training)
    reason = " ".join([f"Rebuilt from nothing, in {len(history)} round(s).", *notes])
    verdict = manifest.verdict.model_copy(update={"reason": reason, "comparison": None})
    manifest = manifest.model_copy(update={"parent": None, "verdict": verdict})
    with atomic_folder(folder) as version:
        shutil.copytree(published or stage, version, dirs_exist_ok=True)
        write_atomically(version / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode())
    shutil.rmtree(stages)
    return manifest


def _require_everyone(manifest: Manifest) -> None:
    """A domain that missed a stage would leave the model other than a federation's that had it throughout."""
    for result in manifest.domains:
        if result.absent and result.absent != "refresh_declined":
            raise explain(result.domain, result.absent)
