"""Reproductions of the two papers' experiments."""
