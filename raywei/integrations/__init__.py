"""Whole models through their own libraries' loaders. Each library is optional, and imported on first use."""
