"""The two methods differ in one object a layer. Shared code asks that object, and never which method it has."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ASKS = re.compile(r"""(settings|study)\.drdn\b|[=!]= ["'](drdn|dk-ddil)["']|isinstance\(.*WholeNetwork""")


def test_only_drdns_own_files_and_the_studys_validation_ask_whether_a_study_is_drdn():
    sources = [
        path.relative_to(ROOT)
        for package in ("shared", "client", "server", "cli")
        for pattern in ("*.py", "*.html")
        for path in (ROOT / package).rglob(pattern)
    ]
    asking = [path for path in sources if "drdn" not in str(path) and ASKS.search((ROOT / path).read_text("utf-8"))]
    assert asking == [Path("shared/wardround/protocol/study.py")]
