"""Mappings, tensor views over them, and the lease that hands both out."""
