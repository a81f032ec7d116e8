"""Checkpoints in folders and on the Hub: which files count, what they hold, and their fingerprint."""
