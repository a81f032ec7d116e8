"""What must hold for a replica after a fault in a publish or an update."""

from typing import NamedTuple


class Seen(NamedTuple):
    """A rank's state."""

    version: int  # as its report says
    weights: str
    answers: frozenset  # that it has given since it was last asked


def findings(replica, weights, answers, allowed):
    """What is wrong with a replica's live ranks. `weights` are each version's, and it may be on any of `allowed`."""
    if len(served := {rank.version for rank in replica}) > 1:
        yield f"A replica's ranks are on the versions {sorted(served)}."
    for rank in replica:
        if rank.version not in allowed:
            yield f"A rank is on version {rank.version}, and not on one of {sorted(allowed)}."
        elif rank.weights != weights[rank.version]:
            yield f"A rank says that it is on version {rank.version}, but has other weights."
        if strange := rank.answers - answers:
            yield f"A rank gave answers that no version gives: {[*strange]}"
