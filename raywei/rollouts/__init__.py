"""Rolling new weights out to the replicas of a Serve LLM application."""
