"""Starting, following and cancelling rounds."""

from typing import Annotated

from fastapi import Header, Response
from pydantic import Field, field_validator

from wardround.protocol.base import Frozen, Text
from wardround.protocol.views import NewAims, RoundView
from wardround_server.api.access import Actor, NameInPath, NumberInPath, TheCoordinator, allow, guarded_router
from wardround_server.api.paging import Page
from wardround_server.store import evaluations, plans, publication, rounds, studies, thresholds
from wardround_server.store.tables import RoundRow

router = guarded_router("rounds")


class NewRound(Frozen):
    domains: list[Text] = Field(min_length=1, max_length=64, examples=[["north/scanner-1"]])

    @field_validator("domains")
    @classmethod
    def _each_once(cls, domains: list[str]) -> list[str]:
        if len(set(domains)) != len(domains):
            raise ValueError("name each domain once")
        return domains


class NewEvaluation(NewRound):
    domains: list[Text] = Field(
        default=[],
        max_length=64,
        description="By default, the version's own, and those that were named to validate before",
    )


@router.post("/v1/studies/{study}/rounds", status_code=202)
@allow("admin", "coordinator")
def start_round(
    study: NameInPath,
    body: NewRound,
    coordinator: TheCoordinator,
    actor: Actor,
    response: Response,
    idempotency_key: Annotated[Text | None, Header()] = None,
) -> RoundView:
    """Queues a round. The same `Idempotency-Key` again answers the same round."""
    with coordinator.database.writing() as session:
        round_ = rounds.enqueue_arrival(session, actor, studies.get(session, study), body.domains, idempotency_key)
    return _queued(round_, coordinator, response)


@router.post("/v1/studies/{study}/rebuilds", status_code=202)
@allow("admin", "coordinator")
def start_rebuild(study: NameInPath, coordinator: TheCoordinator, actor: Actor, response: Response) -> RoundView:
    """Queues a round that learns the model's domains again from nothing. All of their sites must be online."""
    with coordinator.database.writing() as session:
        round_ = plans.enqueue_rebuild(session, actor, studies.get(session, study))
    return _queued(round_, coordinator, response)


@router.post("/v1/studies/{study}/thresholds", status_code=202)
@allow("admin", "coordinator")
def start_thresholds(
    study: NameInPath, body: NewAims, coordinator: TheCoordinator, actor: Actor, response: Response
) -> RoundView:
    """Queues a round that publishes the same classifier with thresholds fitted on held-out patients.

    Later versions keep these aims, and fit their own thresholds.
    """
    with coordinator.database.writing() as session:
        round_ = thresholds.enqueue(session, actor, studies.get(session, study), body)
    return _queued(round_, coordinator, response)


@router.post("/v1/studies/{study}/models/{version}/evaluation", status_code=202)
@allow("admin", "coordinator")
def start_evaluation(
    study: NameInPath,
    version: NumberInPath,
    coordinator: TheCoordinator,
    actor: Actor,
    response: Response,
    body: NewEvaluation | None = None,
) -> RoundView:
    """Queues a round that scores the version on `test` rows. A domain that only validates is sent the model."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        publication.require_not_leaving(row, version)
        publication.require_not_superseded(session, row, version)
        round_ = evaluations.enqueue(session, actor, row, version, body.domains if body else [])
    return _queued(round_, coordinator, response)


@router.get("/v1/studies/{study}/rounds")
@allow("admin", "coordinator")
def list_rounds(study: NameInPath, coordinator: TheCoordinator, page: Page) -> list[RoundView]:
    with coordinator.database.reading() as session:
        found = rounds.page(session, studies.get(session, study), page.after, page.limit)
    page.link_next([round_.number for round_ in found])
    return [view_of_round(round_) for round_ in found]


@router.get("/v1/studies/{study}/rounds/{number}")
@allow("admin", "coordinator")
def show_round(study: NameInPath, number: NumberInPath, coordinator: TheCoordinator) -> RoundView:
    with coordinator.database.reading() as session:
        return view_of_round(rounds.get(session, studies.get(session, study), number))


@router.post("/v1/studies/{study}/rounds/{number}/cancel")
@allow("admin", "coordinator")
def cancel_round(study: NameInPath, number: NumberInPath, coordinator: TheCoordinator, actor: Actor) -> RoundView:
    """A running round stays `running` until its sites have stopped, and makes no version. Not for withdrawals."""
    with coordinator.database.writing() as session:
        round_ = rounds.get(session, studies.get(session, study), number)
        rounds.cancel(session, actor, round_)
    coordinator.queue.wake()
    return view_of_round(round_)


def _queued(round_: RoundRow, coordinator: TheCoordinator, response: Response) -> RoundView:
    coordinator.queue.wake()
    response.headers["Location"] = f"/v1/studies/{round_.study}/rounds/{round_.number}"
    return view_of_round(round_)


def view_of_round(round_: RoundRow) -> RoundView:
    return RoundView.model_validate(round_, from_attributes=True)
