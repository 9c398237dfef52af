"""The rows of a label sheet. Cells stay text."""

import re
from collections.abc import Iterator

from wardround.protocol.study import Study
from wardround_client.dataset.columns import Header, name_key
from wardround_client.dataset.records import Problem, Row
from wardround_client.dataset.settings import RECORD_KEYWORDS
from wardround_client.dataset.splits import SPLIT_NAMES

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u202a\u202c\u2060\x1a"))
_QUOTED = re.compile(r"=?\"(.*)\"|'(.*)'|“(.*)”")  # Explorer's "Copy as path", and Excel's ="007"
_FORMULA_ERROR = re.compile(r"#(N/A|NV|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")
_SUMMARY = re.compile(r"((grand |sub)?totals?|summe?|count|gesamt)([ :][^./\\]*)?", re.I)
_RULE = re.compile(r"[-=_:+|` ]*")


def sheet_rows(header: Header, study: Study) -> Iterator[Row | Problem]:
    """A row, or the problem that keeps it from being one, for each line under the header that has text."""
    titles = {role: name_key(header.names[at]) for role, at in header.columns.items()}
    for number, cells in header.table.lines():
        if number <= header.number or all(_RULE.fullmatch(_clean(cell)) for cell in cells if cell):
            continue
        text = {role: _clean(cells[at]) if at < len(cells) else "" for role, at in header.columns.items()}
        if all(name_key(text[role]) == title for role, title in titles.items()):
            continue  # Sheets that were pasted together repeat the header.
        if _is_remark(cells, text, study):
            cause = f'"{_clean(next(filter(None, cells)))[:60]}" was read as a remark, not as a case.'
            yield Problem("remark", number, None, cause, "If it is a case, give it a path and a label.")
        elif fault := _fault(header, cells, text):
            path = next(iter(text.values()))[:200] or None
            yield Problem("bad_row", number, path, *fault, left_out=1)
        else:
            yield _row(number, text, study)


def _clean(cell: str) -> str:
    text = (cell if cell.isascii() and cell.isprintable() else cell.translate(_INVISIBLE)).strip()
    quoted = _QUOTED.fullmatch(text)
    return quoted[quoted.lastindex or 0].strip() if quoted else text


def _is_remark(cells: list[str], text: dict[str, str], study: Study) -> bool:
    """A comment, a total, or a lone sentence such as "Exported on 3 May"."""
    first, *others = (cell.strip() for cell in cells if cell.strip())
    if first.startswith("# ") or (_SUMMARY.fullmatch(first) and not re.search(r"[^\W\d]", text["label"])):
        return True
    if others or text["label"] not in ("", cells[0].strip()):
        return False
    return (" " in first or first.startswith("#")) and not re.search(r"[/\\]|\.[A-Za-z]{2,5}$", first)


def _fault(header: Header, cells: list[str], text: dict[str, str]) -> tuple[str, str] | None:
    if any(cell.strip() for cell in cells[len(header.names) :]):
        return (
            "The row has more cells than the header, so its columns may have shifted.",
            "Put quotation marks around text that holds the delimiter, or name every column.",
        )
    for role, value in text.items():
        if _FORMULA_ERROR.fullmatch(value):
            return f"The {role} is a formula's error, {value}.", "Correct the formula."
        if not value and role not in ("label", "patient", "split"):
            return f"The {role} is empty.", "Fill it in, or delete the row."
    if text.get("split") and name_key(text["split"]) not in SPLIT_NAMES:
        return f'The split is "{text["split"][:60]}".', "Write train, val or test, or leave it empty."
    return None


def _row(number: int, text: dict[str, str], study: Study) -> Row:
    records = ((keyword, text[role]) for role, keyword in RECORD_KEYWORDS.items() if role in text)
    return Row(
        number=number,
        label=text["label"],
        patient=text.get("patient", ""),
        split=SPLIT_NAMES.get(name_key(text.get("split", ""))),
        paths=tuple(text[role] for role in (*study.inputs, "mask") if role in text),
        record=next(records, None),
    )
