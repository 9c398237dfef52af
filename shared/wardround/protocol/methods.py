"""What each of the two methods is able to do, and asks of a site. Code that is shared between them asks here.

A method's loader is in `wardround.model.embedder` and its steps are in `wardround_server.rounds.run`, since this layer
may import neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from wardround.protocol.recipe import DrdnRecipe, Recipe
from wardround.protocol.study import Study
from wardround.protocol.tasks import Adapter, TrainAdapter, TrainNetwork
from wardround.protocol.whole_network import WholeNetwork


@dataclass(frozen=True)
class Method:
    """`weights` is what a version holds and `training` the step that teaches it, by the settings in `recipe`.

    A method that `sends_network` protects nothing. One that `has_backbone` tells unfamiliar cases by their embeddings,
    and any other by their appearance. Unless it `can_unlearn`, a domain leaves only if all is learnt anew.
    """

    title: str
    weights: type[Adapter] | type[WholeNetwork]
    training: type[TrainAdapter] | type[TrainNetwork]
    recipe: Callable[[Study], Recipe | DrdnRecipe]
    sends_network: bool
    has_backbone: bool
    can_unlearn: bool


METHODS = {
    "dk-ddil": Method(
        "DK-DDIL", Adapter, TrainAdapter, attrgetter("recipe"), sends_network=False, has_backbone=True, can_unlearn=True
    ),
    "drdn": Method(
        "DRDN",
        WholeNetwork,
        TrainNetwork,
        attrgetter("drdn"),
        sends_network=True,
        has_backbone=False,
        can_unlearn=False,
    ),
}


def method_of(study: Study) -> Method:
    return METHODS[study.method]
