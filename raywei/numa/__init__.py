"""NUMA topology, binding a process to a node, and placing pages on one."""
