"""What the operator's commands do on each node: status, inspect, doctor, pin, evict, policy and verify."""
