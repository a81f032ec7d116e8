"""Whole models through their own libraries' loaders. Each library is optional, and imported only when it is used."""
