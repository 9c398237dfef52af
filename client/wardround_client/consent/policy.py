"""A site's own limits. They are set at the site, and no task or study can change them."""

from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from wardround.errors import InputError
from wardround.protocol.base import Frozen, describe
from wardround.protocol.methods import method_of
from wardround.protocol.replies import PolicyName
from wardround.protocol.study import MIN_PATIENTS_PER_CLASS, Study

# How well the patients of any one class may be told from others, over all that a domain sends. 0.5 is a guess.
MAX_AUC: dict[PolicyName, float] = {"strict": 0.6, "standard": 0.67}
# Up to this many patients, a difference between two releases says who they are.
FEW_PATIENTS = 20


class Policy(Frozen):
    level: PolicyName = "standard"
    patients_per_class: int = Field(default=MIN_PATIENTS_PER_CLASS, ge=MIN_PATIENTS_PER_CLASS)
    patients_per_domain: int = Field(default=10, ge=10)
    new_labels: int = Field(default=10, ge=0, description="How many labels a study may gain under one approval")
    basis_width: int = Field(default=96, ge=6, le=768, description="The most directions that a projection has")
    budget: int = Field(default=1000, ge=1, description="Questions that a domain may answer, in all its life")
    refreshes: bool = Field(default=True, description="Whether a domain answers in later rounds too")
    epsilon: float | None = Field(default=None, ge=0.1, le=50, description="Differential privacy for each patient")
    validates: bool = Field(
        default=False,
        exclude_if=lambda validates: not validates,
        description="The domain teaches nothing, and all of its cases are `test`",
    )

    @model_validator(mode="before")
    @classmethod
    def _level_of_format_1(cls, fields: Any) -> Any:
        """That format had no level, and told `strict` by its least class size."""
        if isinstance(fields, dict) and "level" not in fields and fields.get("patients_per_class") == FEW_PATIENTS:
            return {**fields, "level": "strict"}
        return fields

    @property
    def exact_minimum(self) -> int:
        """Classes under this size are left out as the folder is read.

        Under differential privacy noisy counts choose instead, or one patient could decide on a whole class.
        """
        return 0 if self.epsilon or self.validates else self.patients_per_class

    def protects(self, study: Study) -> bool:
        """Whether the domain adds noise. Beside a whole network, noise on the statistics would hide nothing."""
        return bool(self.epsilon) or (self.level != "trusting" and not self.sends_network(study))

    def sends_network(self, study: Study) -> bool:
        return method_of(study).sends_network and not self.validates

    def changed(self, **fields: object) -> Self:
        """With the `fields` that are given. A `level` comes with the least class size that every level has."""
        reset = {"patients_per_class": MIN_PATIENTS_PER_CLASS} if fields.get("level", self.level) != self.level else {}
        try:
            return self.model_validate(self.model_dump() | reset | fields)
        except ValidationError as error:
            cause = f"That is no policy: {describe(error.errors())}."
            raise InputError("policy_invalid", cause, "`wardround site approve --help` lists the options.") from None

    def for_a_new_domain(self) -> Self:
        """Trust is given to one study at a time, and never handed on."""
        return self.changed(level="standard" if self.level == "trusting" else self.level, validates=False)


DEFAULT_POLICY = Policy()
