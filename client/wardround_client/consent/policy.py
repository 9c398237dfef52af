"""A site's own limits. They are set at the site, and no task or study can change them."""

from typing import Self

from pydantic import Field

from wardround.protocol.base import Frozen
from wardround.protocol.labels import MAX_LABELS
from wardround.protocol.study import MIN_PATIENTS_PER_CLASS

# Up to this many patients, a class mean says noticeably who is in it.
FEW_PATIENTS = 20
PRESETS = {"standard": MIN_PATIENTS_PER_CLASS, "strict": FEW_PATIENTS}
COLUMNS_PER_LABEL = 3
WIDEST_BASIS = COLUMNS_PER_LABEL * MAX_LABELS


class Policy(Frozen):
    patients_per_class: int = Field(default=MIN_PATIENTS_PER_CLASS, ge=MIN_PATIENTS_PER_CLASS)
    patients_per_domain: int = Field(default=10, ge=10)
    new_labels: int = Field(default=10, ge=0, description="How many labels a study may gain under one approval")
    basis_width: int = Field(default=96, ge=2 * COLUMNS_PER_LABEL, le=WIDEST_BASIS)
    budget: int = Field(default=1000, ge=1, description="Columns that a domain may release, in all its life")
    refreshes: bool = Field(default=True, description="Whether a domain answers in later rounds too")
    epsilon: float | None = Field(default=None, ge=0.1, le=50, description="Differential privacy for each patient")

    @property
    def exact_minimum(self) -> int:
        """Classes under this size are left out as the folder is read.

        Under differential privacy noisy counts choose instead, or one patient could decide on a whole class.
        """
        return 0 if self.epsilon else self.patients_per_class

    def changed(self, **fields: object) -> Self:
        return self.model_validate(self.model_dump() | fields)


DEFAULT_POLICY = Policy()
