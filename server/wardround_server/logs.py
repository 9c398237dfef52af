"""The service's log on standard error: sentences at a terminal, and one JSON object a line anywhere else."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

_FIELDS = ("study", "round", "site")
# These quote bytes or headers of an upload.
_SILENCED = (
    "python_multipart",
    "pydicom",
    "pynetdicom",
    "nibabel",
    "nibabel.global",
    "PIL",
    "imagecodecs",
    "monai",
    "py.warnings",
)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Readable("%(asctime)s %(levelname)s %(message)s") if sys.stderr.isatty() else _Json())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("wardround_server").setLevel(logging.INFO)
    for name in _SILENCED:
        silenced = logging.getLogger(name)
        silenced.disabled, silenced.propagate, silenced.handlers = True, False, [logging.NullHandler()]


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().strip(),
            **{field: getattr(record, field) for field in _FIELDS if hasattr(record, field)},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Further lines are indented, so that no text can pose as an entry, or steer the terminal."""
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], super().format(record)).replace("\n", "\n    ")
