"""All that a domain ever sends during a round: the fields of a contribution, progress, or a failure's code."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, TypeAdapter

from wardround.protocol.base import Frozen
from wardround.protocol.wire import Array

FailureCode = Literal[
    "site_offline",
    "protocol_mismatch",
    "preprocessing_mismatch",
    "backbone_mismatch",
    "backbone_missing",
    "domain_not_offered",
    "domain_changed",
    "data_unusable",
    "message_invalid",
    "site_error",
]


class Failure(Frozen):
    """Only a code, because an exception's text can name a file or a patient."""

    step: Literal["failure"] = "failure"
    code: FailureCode


class Progress(Frozen):
    step: Literal["progress"] = "progress"
    activity: Literal["reading", "embedding", "training"]
    done: NonNegativeInt
    total: NonNegativeInt


class Means(Frozen):
    """`counts` is [labels] and `means` is [labels, features]; both are zero for a class that the site lacks."""

    step: Literal["means"] = "means"
    counts: Array
    means: Array
    left_out: NonNegativeInt


Reply = Annotated[Means | Failure, Field(discriminator="step")]
REPLY: TypeAdapter[Reply] = TypeAdapter(Reply)
