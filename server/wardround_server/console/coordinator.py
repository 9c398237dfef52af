"""The pages on which a study is run."""

from typing import get_args

from fastapi import Response

from wardround.protocol.recipe import DrdnRecipe, Recipe
from wardround.protocol.study import Study
from wardround.protocol.views import VersionView
from wardround_server.api import models, rounds, sites, studies
from wardround_server.api.access import MAX_INTEGER, NameInPath, TheCoordinator, allow_like
from wardround_server.api.domains import list_domains
from wardround_server.console.comparison import Comparison
from wardround_server.console.figures import PurgedResults, Results, change_rows, in_order
from wardround_server.console.pages import Number, Viewer, page_router
from wardround_server.store import publication
from wardround_server.store import rounds as stored_rounds
from wardround_server.store import studies as stored_studies
from wardround_server.store import versions as stored_versions

ON_A_PAGE = 20

router = page_router()


@router.get("/console/new-study")
@allow_like(studies.create_study)
def new_study(viewer: Viewer) -> Response:
    recipe, drdn = Recipe.model_fields, DrdnRecipe.model_fields
    methods = get_args(Study.model_fields["method"].annotation)
    return viewer.page("new_study.html", defaults=Study.model_fields, methods=methods, recipe=recipe, drdn=drdn)


@router.get("/console/sites")
@allow_like(sites.list_sites)
def show_sites(viewer: Viewer, coordinator: TheCoordinator) -> Response:
    invitations = sites.list_invitations(coordinator) if viewer.invites() else []
    return viewer.page("sites.html", sites=sites.list_sites(coordinator), invitations=invitations)


@router.get("/console/studies/{study}/labels")
@allow_like(studies.add_labels)
def show_labels(study: NameInPath, viewer: Viewer, coordinator: TheCoordinator) -> Response:
    return viewer.page(
        "labels.html", study=studies.show_study(study, coordinator), domains=list_domains(study, coordinator)
    )


@router.get("/console/studies/{study}/rounds")
@allow_like(rounds.list_rounds)
def show_rounds(
    study: NameInPath, viewer: Viewer, coordinator: TheCoordinator, before: Number = MAX_INTEGER
) -> Response:
    with coordinator.database.reading() as session:
        row = stored_studies.get(session, study)
        found = stored_rounds.latest(session, row, before, ON_A_PAGE + 1)
        superseded = stored_versions.superseded(session, row)
        kept = [version.version for version in stored_versions.kept(session, row)]
        publishers = publication.publishers(session, row)
    return viewer.page(
        "rounds.html",
        kept=kept,
        publishers=publishers,
        study=studies.show_study(study, coordinator),
        domains=list_domains(study, coordinator),
        sites={site.name: site for site in sites.list_sites(coordinator)},
        rounds=[rounds.view_of_round(round_) for round_ in found[:ON_A_PAGE]],
        change_rows=change_rows,
        superseded=superseded,
        has_older=len(found) > ON_A_PAGE,
    )


@router.get("/console/studies/{study}/versions")
@allow_like(models.list_versions)
def show_versions(
    study: NameInPath, viewer: Viewer, coordinator: TheCoordinator, before: Number = MAX_INTEGER
) -> Response:
    with coordinator.database.reading() as session:
        row = stored_studies.get(session, study)
        found = stored_versions.latest(session, row, before, ON_A_PAGE + 1)
        kept = [version.version for version in stored_versions.kept(session, row)]
        published = stored_versions.get(session, row, row.published_version) if row.published_version else None
        manifest = stored_versions.manifest_of(published) if published else None
        listed = models.listed(session, row, found[:ON_A_PAGE])
        superseded = stored_versions.superseded(session, row)
    results: dict[int, Results | PurgedResults] = {
        each.version: Results(each) if isinstance(each, VersionView) else PurgedResults(each)
        for each in reversed(listed)
        if isinstance(each, VersionView) or each.scores
    }
    return viewer.page(
        "versions.html",
        study=studies.show_study(study, coordinator),
        versions=listed,
        published=manifest,
        results=results,
        domains=in_order(each.domains for each in results.values()),
        kept=kept,
        superseded=superseded,
        has_older=len(found) > ON_A_PAGE,
    )


@router.get("/console/studies/{study}/compare")
@allow_like(models.show_version)
def compare(study: NameInPath, first: Number, second: Number, viewer: Viewer, coordinator: TheCoordinator) -> Response:
    comparison = Comparison(*(models.show_version(study, version, coordinator) for version in (first, second)))
    return viewer.page(
        "compare.html",
        study=studies.show_study(study, coordinator),
        comparison=comparison,
    )
