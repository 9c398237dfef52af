"""The cases that a command's arguments name."""

import os
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.study import Study
from wardround_cli.prediction.folders import cases_in_folder
from wardround_cli.prediction.sources import Case, Source, remote


def cases_from_arguments(study: Study, arguments: list[str], masks: list[Path]) -> list[Case]:
    """The first path of each input makes the first case, and so on. A folder may hold many cases of one input."""
    given: dict[str, list[Source]] = {name: [] for name in study.inputs}
    for argument in arguments:
        name, text = _input_and_path(study, argument)
        given[name].append(remote(text) or Path(os.path.expanduser(text)))  # noqa: PTH111 (pathlib refuses ~x.png)
    count = max(map(len, given.values()))
    if short := [name for name, sources in given.items() if len(sources) < count]:
        raise InputError("input_missing", f"A case lacks the input {short[0]}.", _how_to_name(study))
    if masks and not study.mask:
        raise InputError("mask_unused", f"The study {study.name} takes no mask.", "Leave --mask out.")
    if study.mask and len(masks) != count:
        cause = f"The study {study.name} needs one mask for each case, and got {len(masks)} for {count}."
        remedy = "Give --mask once for each case, in the same order, or list the cases in a --sheet."
        raise InputError("mask_missing", cause, remedy)
    if len(study.inputs) == 1 and not study.mask:
        return [case for source in given[study.inputs[0]] for case in _cases_in(study, source)]
    return [
        Case(" + ".join(map(str, sources)), dict(zip(given, sources, strict=True)), masks[index] if masks else None)
        for index, sources in enumerate(zip(*given.values(), strict=True))
    ]


def _cases_in(study: Study, source: Source) -> list[Case]:
    if isinstance(source, Path) and os.path.isdir(source):  # noqa: PTH112 (pathlib raises on a closed parent)
        return cases_in_folder(study, source)
    return [Case(str(source), {study.inputs[0]: source})]


def _input_and_path(study: Study, argument: str) -> tuple[str, str]:
    name, _, path = argument.partition("=")
    if path and name.lower() in study.inputs:
        return name.lower(), path
    if len(study.inputs) > 1:
        # Swapped inputs would give a wrong answer and no error, so their order is never guessed.
        raise InputError("input_unknown", f"{argument} does not say which input it is.", _how_to_name(study))
    return study.inputs[0], argument


def _how_to_name(study: Study) -> str:
    return f"Give each case as {' '.join(f'{name}=PATH' for name in study.inputs)}, or list the cases in a --sheet."
