"""The detached Ray actor of each storage domain."""
