"""Whether joining was worth it: a version against what the domain would have made alone, by the same method."""

import math

import torch

from wardround.learning import judging
from wardround.learning.judging import USUAL_SHARPNESS, Judged
from wardround.learning.merge import merge_b
from wardround.learning.own_model import alone
from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import expand_factors
from wardround.protocol.methods import method_of
from wardround.protocol.replies import Factors
from wardround.protocol.tallies import Gain
from wardround.protocol.tasks import Adapter, Classifier, TrainAdapter
from wardround_client.work import sums
from wardround_client.work.allowances import of_test_patients
from wardround_client.work.embeddings import Embeddings
from wardround_client.work.releases import Releases
from wardround_client.work.training import train_adapter


def gain(releases: Releases, adapter: str, head: Head, tested: Sample) -> Gain | None:
    """For the version with this `head`, which embeds the `test` cases as in `tested`.

    Alone, a domain needs no noise. Both sides choose among the classes that both have, and neither may abstain.
    """
    embeddings = releases.embeddings
    if not method_of(embeddings.study.settings).has_backbone or not len(tested.labels):
        return None
    classes = embeddings.labels[embeddings.splits["train"]].unique()
    classes = classes[torch.isin(classes, head.label_ids)]
    if len(classes) < 2:
        return None
    frozen = embeddings.frozen()
    weights = embeddings.weights(adapter)
    has_adapter = isinstance(weights, Adapter) and bool(weights.b.any())
    may_train = has_adapter and math.isinf(releases.limit) and bool(embeddings.splits["val"])
    own_adapter = _trained_alone(embeddings, frozen) if may_train else frozen
    own_answers = _head(embeddings, own_adapter).classify(embeddings.sample(own_adapter, "test").embeddings, classes)
    shared = torch.isin(tested.labels, classes)
    is_right_alone = (own_answers == tested.labels)[shared]
    is_right = (head.classify(tested.embeddings, classes) == tested.labels)[shared]
    allowance, patients = of_test_patients(releases), tested.patients[shared]
    better = sums.count(allowance, is_right & ~is_right_alone, patients)
    worse = better and sums.count(allowance, ~is_right & is_right_alone, patients)
    if not (better and worse):
        return None
    return Gain(better=better, worse=worse, beyond=int((~shared).sum()), has_own_adapter=own_adapter != frozen)


def _head(embeddings: Embeddings, adapter: str) -> Head:
    study = embeddings.study
    return alone(embeddings.sample(adapter, "train"), len(study.labels), study.settings.recipe.prior_weight)


def _trained_alone(embeddings: Embeddings, frozen: str) -> str:
    """The digest of the domain's own adapter, if its held-out patients prefer that to the `frozen` backbone."""
    prototypes = _head(embeddings, frozen).to_message()
    classifier = Classifier(adapter=frozen, prototypes=prototypes, sharpness=USUAL_SHARPNESS)
    factors = train_adapter(TrainAdapter(classifier=classifier), embeddings)
    assert isinstance(factors, Factors)
    update = expand_factors(*map(torch.tensor, (factors.mask, factors.u_columns, factors.v_rows)))
    a, b = merge_b([update], cases=[1], max_gain=1)
    own = Adapter(a=a.half().numpy(), b=b.half().numpy())
    embeddings.keep(own)

    def judged(adapter: str) -> Judged:
        held_out = embeddings.sample(adapter, "val")
        return Judged.by(_head(embeddings, adapter), USUAL_SHARPNESS, held_out, len(embeddings.study.labels))

    return own.digest if judging.compare(judged(frozen), judged(own.digest)).gain > 0 else frozen
