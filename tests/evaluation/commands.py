import contextlib
import io
from types import SimpleNamespace

import pytest

from wardround_cli.main import main


def run(*arguments, status=0):
    """`wardround ...`, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        patch.setattr("sys.argv", ["wardround", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
    assert ended.value.code == status, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=" ".join(err.getvalue().split()))
