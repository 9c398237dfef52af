"""What each of the two methods is able to do, and asks of a site. Code that is shared between them asks here."""

from dataclasses import dataclass

from wardround.protocol.study import Study
from wardround.protocol.tasks import Adapter, TrainAdapter, TrainNetwork
from wardround.protocol.whole_network import WholeNetwork


@dataclass(frozen=True)
class Method:
    """`weights` is what a version holds and `training` the step that teaches it.

    A method that `sends_network` has no backbone and protects nothing. Nor can it take a domain out again, other than
    by learning anew from nothing.
    """

    title: str
    weights: type[Adapter] | type[WholeNetwork]
    training: type[TrainAdapter] | type[TrainNetwork]
    sends_network: bool


METHODS = {
    "dk-ddil": Method("DK-DDIL", Adapter, TrainAdapter, sends_network=False),
    "drdn": Method("DRDN", WholeNetwork, TrainNetwork, sends_network=True),
}


def method_of(study: Study) -> Method:
    return METHODS[study.method]
