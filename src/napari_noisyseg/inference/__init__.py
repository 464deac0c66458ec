"""Applying a model to a slide, tile by tile."""
