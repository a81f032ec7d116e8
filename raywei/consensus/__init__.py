"""How processes agree: producer elections and cohort votes.

The state machines are coroutines that reach the outside only through an `Environment`. The same code runs in ranks,
in the coordinator, and in a simulation that crashes, delays and reorders it at every `await`.
"""
