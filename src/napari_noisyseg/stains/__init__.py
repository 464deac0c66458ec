"""Stain colours and dye estimates, and the check that an image shows the expected stain."""
