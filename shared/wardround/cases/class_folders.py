"""The rows of a folder with no sheet: `[split/]label/case`."""

from collections.abc import Iterator

from wardround.cases.folder import SIDE_SUFFIXES, Folder, stem
from wardround.cases.rows import SPLIT_NAMES, Problem, Row, Split, name_key
from wardround.errors import InputError
from wardround.protocol.study import Study

_NO_CLASS = {"images", "image", "img", "imgs", "masks", "scans", "data", "dicom", "nifti", "export"}
_WHOLE_VOLUME = (".nii", ".nii.gz", ".zip")


def class_folders(folder: Folder) -> list[tuple[str, Split | None]]:
    classes: list[tuple[str, Split | None]] = []
    for directory in folder.children("")[0]:
        split = SPLIT_NAMES.get(name_key(directory))
        classes += [(path, split) for path in folder.children(directory)[0]] if split else [(directory, None)]
    if not classes or any(name_key(_name(path)) in _NO_CLASS for path, _ in classes):
        raise InputError(
            "sheet_missing",
            f"{folder.root} has neither a label sheet nor one folder per class.",
            "Add labels.csv with the columns path and label, or name one folder after each label.",
        )
    return classes


def class_rows(folder: Folder, classes: list[tuple[str, Split | None]], study: Study) -> Iterator[Row | Problem]:
    roles = [*study.inputs, *(["mask"] if study.mask else [])]
    for directory, split in classes:
        try:
            for paths in _cases(folder, directory, study, roles):
                if len(paths) == len(roles):
                    yield Row(None, _name(directory), "", split, paths)
                else:
                    remedy = f"Give each case a folder with one item named after each of: {', '.join(roles)}."
                    yield Problem("missing", None, paths[0], "The case is not complete.", remedy, left_out=1)
        except InputError as error:
            raise InputError(error.code, f'In the class "{_name(directory)}": {error.cause}', error.remedy) from None


def _cases(folder: Folder, directory: str, study: Study, roles: list[str]) -> Iterator[tuple[str, ...]]:
    """Each case's paths."""
    subfolders, files = folder.children(folder.find(directory))
    yield from ((file,) for file in _without_side_files([file for file in files if folder.is_image(file)]))
    for subfolder in subfolders:
        if len(roles) > 1:
            yield _named_parts(folder, subfolder, study, roles)
            continue
        below = [file for _, files in folder.walk(subfolder) for file in files]
        if study.kind == "image":
            cases = _without_side_files([file for file in below if folder.is_image(file)])
        else:
            cases = _whole_volumes(folder, below)
        yield from ((case,) for case in cases or [subfolder])


def _named_parts(folder: Folder, case: str, study: Study, roles: list[str]) -> tuple[str, ...]:
    """`t1.nii.gz`, `case7_t1.nii.gz` or `T1/` for each role, or the case's own folder for series rules."""
    items = [path for paths in folder.children(case) for path in paths]
    named = {role: _without_side_files([path for path in items if _is_named(path, role)], role) for role in roles}
    if len(study.inputs) == 1 and not named[roles[0]]:
        named[roles[0]] = _whole_volumes(folder, [path for path in items if not _is_named(path, "mask")])
    for role in study.inputs:
        named[role] = named[role] or [case]
    return tuple(paths[0] for paths in named.values()) if {*map(len, named.values())} == {1} else (case,)


def _whole_volumes(folder: Folder, paths: list[str]) -> list[str]:
    """The files that are a volume each. NRRD or MHA beside another scan is most likely drawn on it, or a copy."""
    usual = [path for path in paths if path.lower().endswith(_WHOLE_VOLUME)]
    side = [path for path in paths if path.lower().endswith(SIDE_SUFFIXES)]
    if usual or not side or any(folder.is_image(path) for path in paths if path not in side):
        return usual
    return _without_side_files(side)


def _without_side_files(paths: list[str], role: str = "") -> list[str]:
    """Without copies in another format, or 3D Slicer's drawings where no mask is wanted."""
    usual = {stem(path) for path in paths if not path.lower().endswith(SIDE_SUFFIXES)}
    kept = [path for path in paths if not path.lower().endswith(SIDE_SUFFIXES) or stem(path) not in usual]
    return [path for path in kept if role == "mask" or not path.lower().endswith(".seg.nrrd")]


def _is_named(path: str, role: str) -> bool:
    name = stem(_name(path)).lower()
    return name == role or name.endswith((f"_{role}", f"-{role}", f" {role}"))


def _name(path: str) -> str:
    return path.rpartition("/")[2]
