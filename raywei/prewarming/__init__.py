"""`raywei.prewarm` and `raywei push`: putting artifacts on every node, or in the remote store, ahead of time."""
