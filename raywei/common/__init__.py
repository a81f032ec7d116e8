"""Plumbing that all packages share: deadlines, progress, threads and digests."""
