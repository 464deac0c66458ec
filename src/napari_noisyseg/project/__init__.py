"""A project (images, annotations, a model and results) and the run directory that stores it."""
