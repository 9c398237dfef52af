import numpy as np

from tests.flower.fleet import doubled, task
from wardround.protocol import wire
from wardround.protocol.tasks import TASK, Calibrate, Classifier, Prototypes, Statistics


def test_a_task_that_holds_another_sites_summary_with_defaults_arrives_whole():
    """A default of 0 in a float's place makes pydantic write the request a second time."""
    prototypes = Prototypes(**{name: np.full(2, place) for place, name in enumerate(Prototypes.model_fields)})
    classifier = Classifier(adapter="0" * 64, prototypes=prototypes, others=(Statistics(summary=doubled(task())),))
    sent = wire.encode(task().model_copy(update={"request": Calibrate(classifier=classifier)}))
    received = wire.decode(sent, TASK)
    assert received.request.classifier.others[0].summary.means.tolist() == [2, 4, 6]
    assert received.request.classifier.prototypes.centre.tolist() == [2, 2]
    assert wire.encode(received) == sent
