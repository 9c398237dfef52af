"""What the benchmarks change in a replayed study, and its sites' cases as one sample."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from wardround.learning.statistics import Sample
from wardround.protocol.study import Study
from wardround_cli.simulation.replay import Cohort


def with_recipe(study: Study, **settings: float) -> Study:
    return study.model_copy(update={"recipe": study.recipe.model_copy(update=settings)})


def untrained(cohort: Cohort) -> Cohort:
    """In a study with `epochs = 0`."""
    settings = with_recipe(cohort.study.settings, epochs=0)
    return replace(cohort, study=cohort.study.model_copy(update={"settings": settings}))


def join(samples: Sequence[Sample]) -> Sample:
    """Patients of different samples are taken to be different people."""
    patients, start = [], 0
    for sample in samples:
        distinct, numbers = sample.patients.unique(return_inverse=True)
        patients.append(numbers + start)
        start += len(distinct)
    embeddings = torch.cat([each.embeddings for each in samples])
    labels = torch.cat([each.labels for each in samples])
    return Sample(embeddings, labels, torch.cat(patients), measurements=samples[0].measurements, parts=samples[0].parts)
