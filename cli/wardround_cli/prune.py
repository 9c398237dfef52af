"""`wardround model prune` and `wardround site prune`."""

from typing import TYPE_CHECKING, Annotated

import typer

from wardround_cli.coordinator.connection import StudyName, connected
from wardround_cli.site.options import DEFAULT_STATE, State, joined_site
from wardround_cli.terminal import say

if TYPE_CHECKING:
    from wardround.rest.client import Client

DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would go, and delete nothing.")]


@connected
def prune_versions(
    client: "Client",
    study: StudyName,
    keep: Annotated[int, typer.Option(min=0, help="Keep so many earlier published versions, for a rollback.")] = 5,
    days: Annotated[int, typer.Option(min=0, help="Keep every version that is younger.")] = 30,
    dry_run: DryRun = False,
) -> None:
    """Delete old versions for good, but for their scores. The published one stays, and any that a round needs."""
    versions = client.prune(study, keep, days, dry_run)
    if versions:
        say(f"{'Would purge' if dry_run else 'Purged'} these versions of {study}: {', '.join(map(str, versions))}.")
    else:
        say(f"Every version of {study} is in use, evaluated, under {days} days old, or kept for a rollback.")


def prune_copies(
    days: Annotated[int, typer.Option(min=0, max=36_500, help="Keep what was used in so many days.")] = 30,
    state: State = DEFAULT_STATE,
    dry_run: DryRun = False,
) -> None:
    """Delete cached pixels, embeddings and contact sheets that have lain unused. A round makes again what it needs."""
    from wardround_client import pruning

    site = joined_site(state)
    copies = pruning.stale_copies(site, days)
    for copy in copies:
        if not dry_run:
            pruning.delete(copy)
        say(f"{copy.size_bytes / 1e6:10,.1f} MB  {copy.path.relative_to(site.root)}")
    if copies:
        say(f"{'Would delete' if dry_run else 'Deleted'} {sum(copy.size_bytes for copy in copies) / 1e6:,.1f} MB.")
    else:
        say(f"Nothing in {site.root} has lain unused for {days} days.")
