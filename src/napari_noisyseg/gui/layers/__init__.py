"""Presenters: each synchronises one kind of napari layer with the panel's state."""
