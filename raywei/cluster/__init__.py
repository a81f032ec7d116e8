"""Thin wrappers around Ray: the connection, the key-value store, nodes, and calls to a coordinator."""
