"""The loss test on a B: a site's own B lowers the loss most for the patients who trained it.

It needs pixels, so it is made once, on a sample of the study's real split.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cohorts import join
from benchmarks.figures import auc
from wardround.learning.own_model import alone
from wardround.learning.statistics import Sample, folds_of
from wardround.model.embedder import open_embedder
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import expand_factors
from wardround.protocol.replies import FOLDS, Factors
from wardround.protocol.tasks import Adapter
from wardround_cli.simulation.federation import Simulation, Version
from wardround_client.work.embeddings import Embeddings
from wardround_server.rounds.stored import read_contributions

# Members, and as many others, at each site.
_MAX_CASES = 50


def adapter_auc(simulation: Simulation, version: Version) -> float | None:
    """Within classes and sites, over every B that the coordinator holds with `version`. None if it holds none."""
    sent = {each.domain: each.factors for each in read_contributions(version.folder) if each.factors}
    if not sent:
        return None
    sites = {each.ref: simulation.sites.embeddings(each) for each in simulation.arrivals}
    # Members and others alike teach this head, so it favours neither.
    everyone = join([site.sample(site.frozen(), "train", "val", "test") for site in sites.values()])
    head = alone(everyone, len(simulation.arrivals[-1].study.labels), prior_weight=0)
    by_class = [each for domain, factors in sent.items() for each in _aucs(sites[domain], factors, head)]
    return float(np.average([each for each, _ in by_class], weights=[pairs for _, pairs in by_class]))


def _aucs(site: Embeddings, factors: Factors, head: Head) -> Iterator[tuple[float, int]]:
    """Each class's AUC by patient, and the size of its smaller side."""
    taught, everyone = site.sample(site.frozen(), "train"), site.sample(site.frozen(), "train", "val", "test")
    trained = (folds_of(taught, FOLDS) > 0) | bool(site.splits["val"])
    is_member = torch.isin(everyone.patients, taught.patients[trained])
    order = torch.randperm(len(is_member), generator=torch.Generator().manual_seed(0))
    chosen = torch.cat([order[is_member[order] == each][:_MAX_CASES] for each in (True, False)])
    indices = torch.tensor(site.splits["train"] + site.splits["val"] + site.splits["test"])[chosen]
    cases = everyone.where(chosen)
    columns = torch.searchsorted(head.label_ids, cases.labels)
    before, after = (
        F.cross_entropy(head.logits(each), columns, reduction="none")
        for each in (cases.embeddings, _embedded(site, factors, indices))
    )
    # A ratio, since a loss that was small cannot fall far.
    falls = ((before + 0.01) / (after + 0.01)).log()
    rows = Sample(torch.stack([falls, is_member[chosen].float()], dim=1), cases.labels, cases.patients).by_patient()
    for label in rows.labels.unique():
        scores, members = rows.embeddings[rows.labels == label].numpy().T
        smaller_side = int(min(members.sum(), (1 - members).sum()))
        if smaller_side:
            yield auc(scores, members > 0), smaller_side


def _embedded(site: Embeddings, factors: Factors, indices: Tensor) -> Tensor:
    a, b = expand_factors(*map(torch.tensor, (factors.mask, factors.u_columns, factors.v_rows)))
    settings = site.study.settings
    network = open_embedder(settings, site.study.backbone_sha256, Adapter(a=a.numpy(), b=b.contiguous().numpy()))
    batches = indices.split(network.cases_per_batch(settings))
    return torch.cat([network.embed(torch.from_numpy(site.domain.pixels(each.tolist()))) for each in batches])
