"""Which artifacts stay in plasma. Pure functions over what the coordinator knows."""

from collections.abc import Sequence
from typing import NamedTuple


class Resident(NamedTuple):
    name: str
    size: int
    last_used: float
    busy: bool  # leased, pinned, or still being staged


def make_room(residents: Sequence[Resident], size: int, budget: int) -> list[str] | None:
    """The least recently used residents that must go for `size` to fit, or None if it cannot."""
    excess = sum(resident.size for resident in residents) + size - budget
    victims = []
    for resident in sorted(residents, key=lambda resident: resident.last_used):
        if excess > 0 and not resident.busy:
            victims.append(resident.name)
            excess -= resident.size
    return victims if excess <= 0 else None


def idle(residents: Sequence[Resident], seconds: float, now: float) -> list[str]:
    return [resident.name for resident in residents if not resident.busy and now - resident.last_used >= seconds]
