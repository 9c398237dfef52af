"""Model versions, which never change until they are purged."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, defer

from wardround.protocol.results import Manifest
from wardround_server.refusals import Forbidden, Gone, NotFound
from wardround_server.store import domains
from wardround_server.store.tables import StudyRow, VersionRow


def page(session: Session, study: StudyRow, after: int, limit: int) -> Sequence[VersionRow]:
    query = select(VersionRow).filter_by(study=study.name).where(VersionRow.version > after)
    return session.scalars(query.order_by(VersionRow.version).limit(limit)).all()


def latest(session: Session, study: StudyRow, before: int, limit: int) -> Sequence[VersionRow]:
    query = select(VersionRow).filter_by(study=study.name).where(VersionRow.version < before)
    return session.scalars(query.order_by(VersionRow.version.desc()).limit(limit)).all()


def kept(session: Session, study: StudyRow) -> Sequence[VersionRow]:
    query = select(VersionRow).filter_by(study=study.name, purged_at=None).order_by(VersionRow.version)
    return session.scalars(query.options(defer(VersionRow.manifest))).all()


def find(session: Session, study: StudyRow, version: int) -> VersionRow:
    """The version, or its tombstone."""
    row = session.get(VersionRow, (study.name, version))
    if row:
        return row
    raise NotFound(
        "version_not_found",
        f"The study {study.name} has no model version {version}.",
        f"`wardround model list {study.name}` shows its versions.",
    )


def get(session: Session, study: StudyRow, version: int) -> VersionRow:
    row = find(session, study, version)
    if row.purged_at:
        raise Gone(
            "version_purged",
            f"Version {version} of {study.name} was purged on {row.purged_at:%Y-%m-%d}. {row.purged_because}",
            f"`wardround model list {study.name}` shows the versions that remain.",
        )
    return row


def require_taught_by(row: VersionRow, site: str) -> None:
    """Any site may offer a domain to any study, so an offer alone gives no right to its model."""
    if not any(name.startswith(f"{site}/") for name in row.releases):
        cause = f"The site {site} has not taught version {row.version}."
        raise Forbidden("site_not_in_model", cause, "Ask the coordinator to start your domain's round.")


def held(session: Session, study: StudyRow) -> dict[str, str]:
    """The digest of each domain in the version that the next round builds on."""
    return {} if study.base_version is None else find(session, study, study.base_version).releases


def superseded(session: Session, study: StudyRow) -> dict[int, list[str]]:
    """The versions that hold an earlier release of a domain beside a later one, each with those domains.

    Two releases of one domain, subtracted, would show the patients by whom they differ.
    """
    rows = kept(session, study)
    in_model = held(session, study)
    # A release that is still on offer is a later one than the published, not an earlier.
    on_offer = {name: domain.offer["digest"] for name, domain in domains.offered(session, study.name).items()}
    release_counts = Counter(name for name, _ in {release for row in rows for release in row.releases.items()})

    def is_earlier(name: str, digest: str) -> bool:
        return release_counts[name] > 1 and digest not in (in_model.get(name), on_offer[name])

    earlier = {row.version: [name for name, digest in row.releases.items() if is_earlier(name, digest)] for row in rows}
    return {version: names for version, names in earlier.items() if names}


def manifest_of(row: VersionRow) -> Manifest:
    return Manifest.model_validate(row.manifest)


def folder_of(models: Path, study: StudyRow, version: int) -> Path:
    return models / study.folder / str(version)


def add(session: Session, study: StudyRow, manifest: Manifest, traces: Iterable[str]) -> None:
    session.add(
        VersionRow(
            study=study.name,
            version=manifest.version,
            manifest=manifest.model_dump(mode="json"),
            weights_sha256=manifest.weights_sha256,
            releases={result.domain.id: result.domain.digest for result in manifest.domains},
            traces=sorted(traces),
        )
    )
