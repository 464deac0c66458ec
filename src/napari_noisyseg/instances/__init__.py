"""Separate objects, such as fat cells and vessels."""
