"""Measurements of masks: areas, compartments, point counts and group statistics."""
