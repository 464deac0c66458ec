"""A trained model, its metadata and its file format."""
