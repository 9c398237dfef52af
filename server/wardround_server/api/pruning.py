"""Pruning a study's old versions."""

from wardround.protocol.views import Pruned, PruningRule
from wardround_server.api.access import Actor, NameInPath, TheCoordinator, allow, guarded_router
from wardround_server.store import leftovers, pruning, studies

router = guarded_router("models")


@router.post("/v1/studies/{study}/prunings")
@allow("admin", "coordinator")
def prune_versions(study: NameInPath, rule: PruningRule, coordinator: TheCoordinator, actor: Actor) -> Pruned:
    """Purges old versions for good. The published one stays, and so does any that a round builds on."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        found = pruning.prunable(session, row, rule) if rule.dry_run else pruning.prune(session, actor, row, rule)
    leftovers.delete_purged(coordinator.database, coordinator.state.models)
    return Pruned(versions=[each.version for each in found])
