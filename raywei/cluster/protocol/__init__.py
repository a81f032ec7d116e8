"""How processes agree: elections, cohort rounds and fan-out trees.

These are pure state machines. Each is a coroutine that reaches the outside only through a `World`, so the
same code runs on Ray and in a simulation that crashes, delays and reorders it at every `await`.
"""
