"""The resolution policy: what to try, in which order, and what a failure means in each mode."""
