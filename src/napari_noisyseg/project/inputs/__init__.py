"""Sample sheets, and files that are matched to images."""
