"""`raywei.load`: streaming a checkpoint through dtype conversion and a tensor-parallel plan."""
