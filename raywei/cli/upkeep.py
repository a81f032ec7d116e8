"""The commands that change a store: pin, evict, policy and verify."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
