"""Keeps one loaded model for each study, and loads it before the first prediction needs it."""

import importlib
import logging
import threading
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from wardround_server.refusals import Unavailable

if TYPE_CHECKING:
    from wardround.model.predictor import Predictor

log = logging.getLogger(__name__)


class Predictors:
    """A version's folder never changes, and the versions of one study share a parent folder."""

    def __init__(self) -> None:
        self._loaded: dict[Path, tuple[Path, Predictor]] = {}
        self._locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._warmed_up: set[Path] = set()

    def load(self, folder: Path) -> "Predictor":
        """Errors name files on this machine, so they are for its operator."""
        from wardround_server.computing import Predictor

        with self._locks[folder.parent]:
            loaded = self._loaded.get(folder.parent)
            if loaded is None or loaded[0] != folder:
                loaded = self._loaded[folder.parent] = folder, Predictor(folder)
            return loaded[1]

    def get(self, folder: Path) -> "Predictor":
        try:
            return self.load(folder)
        except Exception as error:
            log.error("Cannot load the model in %s: %s", folder, error)
            raise Unavailable(
                "model_unavailable",
                "The coordinator cannot load the published model.",
                "Ask its operator to read its log, which names the file.",
            ) from None

    def keep(self, published: Collection[Path]) -> None:
        """Loads these versions, and lets go of all others, which may have been purged."""
        for study, (folder, _) in list(self._loaded.items()):
            if folder not in published:
                self._loaded.pop(study, None)
        for folder in set(published) - self._warmed_up:
            self._warm_up(folder)
        self._warmed_up = set(published)

    def _warm_up(self, folder: Path) -> None:
        with suppress(Unavailable):
            predictor = self.get(folder)
            predictor.warm_up()
            settings = predictor.manifest.study.settings
            if settings.kind == "volume" and not settings.whole:
                # It brings in MONAI, which would cost the first prediction several seconds.
                importlib.import_module("wardround.imaging.views")
