"""One medical image classifier, taught by hospitals in turn. Research software; no medical device."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from wardround.errors import ImageError, InputError, Unreachable, WardroundError
from wardround.interface import Model, load
from wardround.rest.access import connect

# Torch reads this as it loads. Its idle threads would spin for milliseconds, on cores that ONNX Runtime needs next.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

# These bring in pydantic and numpy, for which every command's start would wait.
_ON_FIRST_USE = {
    "Client": "wardround.rest.client",
    "Prediction": "wardround.protocol.results",
    "Result": "wardround.prediction.result",
    "read_study": "wardround.protocol.study",
}

if TYPE_CHECKING:
    from wardround.prediction.result import Result
    from wardround.protocol.results import Prediction
    from wardround.protocol.study import read_study
    from wardround.rest.client import Client
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_ON_FIRST_USE[name]), name)


__all__ = [
    "Client",
    "ImageError",
    "InputError",
    "Model",
    "Prediction",
    "Result",
    "Unreachable",
    "WardroundError",
    "connect",
    "load",
    "read_study",
]
