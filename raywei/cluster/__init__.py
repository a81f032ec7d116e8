"""What needs Ray: the coordinator, its elections, plasma, and an embedded cluster."""
