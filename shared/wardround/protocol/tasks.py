"""What the coordinator asks of a domain: one task for each step of a round."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from wardround.protocol.base import Frozen, Sha256
from wardround.protocol.domains import DomainRef
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround.protocol.versions import Versions
from wardround.protocol.wire import Array


class StudyState(Frozen):
    """A study as it stands. `labels` is the whole list, in order of id."""

    settings: Study
    labels: tuple[Label, ...]
    backbone_sha256: Sha256


class Adapter(Frozen):
    """`a` is [depth, 2, rank, width], for the inputs of QKV and the projection; `b` is [depth, 4, width, rank]."""

    a: Array
    b: Array

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.a.tobytes() + self.b.tobytes()).hexdigest()


class Embed(Frozen):
    """Embed the training cases under `adapter`, which later steps name by its digest."""

    step: Literal["embed"] = "embed"
    adapter: Adapter


Request = Annotated[Embed, Field(discriminator="step")]


class Task(Frozen):
    versions: Versions = Versions()
    study: StudyState
    round: int
    domain: DomainRef
    request: Request


TASK = TypeAdapter(Task)
