"""Annotation outlines: their file formats, and exact conversion to and from pixels."""
