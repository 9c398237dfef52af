"""The `curl` command that ends the demo."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from wardround.cases.listing import open_listing
from wardround.cases.rows import Row
from wardround.files import write_atomically
from wardround.imaging.upload import for_upload
from wardround.processes import LOOPBACK
from wardround.protocol.study import Study
from wardround_client.dataset.domain import Case


def write_example(study: Study, folder: Path, cache: Path, case: Case, target: Path) -> dict[str, Path]:
    """One file for each field of the form, without headers. A DICOM series becomes one file too."""
    listing = open_listing(folder, study)
    rows = (row for row in listing.rows() if isinstance(row, Row) and row.number == case.row)
    row = next(row for row in rows if case.row or row.shown == case.path)
    found = listing.case(row)
    with found.opened(cache) as sources:
        upload = for_upload(study, sources, found.mask, found.rules)
    files = {}
    for name, (file_name, content) in upload.files.items():
        field = "file" if (name,) == study.inputs else name
        files[field] = target / f"{field}-{file_name}"
        write_atomically(files[field], content)
    return files


def curl_command(url: str, ca_file: Path, token: str, files: Mapping[str, Path]) -> str:
    form = [word for field, path in files.items() for word in ("-F", f"{field}=@{_for_curl(path)}")]
    authorization = f"Authorization: Bearer {token}"
    return shlex.join(["curl", "--noproxy", LOOPBACK, "--cacert", str(ca_file), "-H", authorization, *form, url])


def _for_curl(path: Path) -> str:
    """Curl has its own quoting inside -F, where a comma or a semicolon would end the name."""
    if not re.search(r'[,;"\\\s]', str(path)):
        return str(path)
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path)) + '"'
