"""`raywei.update`: swapping new weights into a model that is serving."""
