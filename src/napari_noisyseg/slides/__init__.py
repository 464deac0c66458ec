"""Images and whole slides, read lazily as 8-bit RGB."""
