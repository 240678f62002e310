"""Which leaves of a state may hold NaN or infinity."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax

from flax_profiling._checkpoint import leaves, survey
from flax_profiling._run.cluster.cluster import Cluster

NAN, INF = "nan", "inf"
# By the leaf's name: NAN if it has one, or else INF.
Flaws = dict[str, str]


def flaws_in(looks: dict[str, survey.Look]) -> Flaws:
    return {
        name: NAN if look.flaws & survey.NAN else INF for name, look in looks.items() if look.flaws
    }


def flaws_of(state: Any, cluster: Cluster) -> Flaws:
    """The same on every process. A collective."""
    return flaws_in(survey.survey(leaves.as_stored(state), cluster))


def has_values(template: Any) -> bool:
    """False for a function that makes the state, and for a tree of shapes."""
    tree = jax.tree.leaves(leaves.saved_form(template))
    return bool(tree) and not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in tree)


def infinities(flaws: Flaws) -> Flaws:
    """What to allow when the state that the job began with is not known."""
    return {name: flaw for name, flaw in flaws.items() if flaw == INF}


def beyond(flaws: Flaws, from_start: Flaws, patterns: Sequence[str]) -> list[str]:
    """A leaf that began with an infinity, such as a mask, may still not turn NaN."""
    return [
        name
        for name, flaw in flaws.items()
        if from_start.get(name) not in (flaw, NAN)
        if not any(name == each or fnmatch.fnmatchcase(name, each) for each in patterns)
    ]
