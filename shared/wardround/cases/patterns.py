"""Paths that a sheet does not spell out: a pattern that each row fills in, and the patterns of a BIDS folder."""

import re
from collections.abc import Mapping
from pathlib import Path

from wardround.cases.folder import Folder, stem
from wardround.cases.rows import as_whole_number
from wardround.cases.settings import PLACEHOLDER, SETTINGS_FILE, DomainSettings
from wardround.errors import InputError
from wardround.protocol.labels import label_key
from wardround.protocol.study import Study

BIDS_SHEET = "participants.tsv"
_BIDS_SUFFIXES = {"t1": "T1w", "t2": "T2w", "pd": "PDw"}


def filled(pattern: str, cells: Mapping[str, str]) -> str:
    """`pattern` with each {column} replaced by that column's cell."""

    def cell(placeholder: re.Match[str]) -> str:
        # A star in a cell is no wildcard.
        return as_whole_number(cells[label_key(placeholder[1])]).replace("*", "?")

    return PLACEHOLDER.sub(cell, pattern.replace("\\", "/")).replace("sub-sub-", "sub-")


def is_bids(sheet: Path) -> bool:
    return sheet.name.lower() == BIDS_SHEET and any(sheet.parent.glob("sub-*/"))


def bids_settings(folder: Folder, study: Study, settings: DomainSettings) -> DomainSettings:
    """`settings`, with a pattern for each input and the mask that they give none for."""
    paths = dict(settings.paths)
    for name in set(study.inputs) - paths.keys():
        suffix = _only_suffix(folder) if name == "path" else _BIDS_SUFFIXES.get(name, name)
        paths[name] = f"sub-{{patient}}/**/*_{suffix}"
    if study.mask:
        paths.setdefault("mask", "derivatives/*/sub-{patient}/**/*_mask")
    return settings.model_copy(update={"paths": paths, "columns": {"patient": "participant_id", **settings.columns}})


def _only_suffix(folder: Folder) -> str:
    """One for the whole folder, so that a participant who lacks that scan is not read from another."""
    subjects = [directory for directory in folder.children("")[0] if directory.startswith("sub-")]
    files = (file for subject in subjects for _, files in folder.walk(subject) for file in files)
    suffixes = {stem(file).rpartition("_")[2] for file in files if file.endswith((".nii", ".nii.gz"))}
    if "T1w" in suffixes or len(suffixes) == 1:
        return "T1w" if "T1w" in suffixes else suffixes.pop()
    raise InputError(
        "ambiguous_path",
        f"{folder.root} has no T1w scans, and holds: {', '.join(sorted(suffixes)[:20]) or 'no NIfTI file'}.",
        f'Choose under [paths] in {SETTINGS_FILE}: path = "sub-{{patient}}/**/*_{min(suffixes, default="T2w")}".',
    )
