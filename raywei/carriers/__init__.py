"""Plasma as the carrier of a lease's bytes: the coordinator's cache of objects, and how a rank maps one."""
