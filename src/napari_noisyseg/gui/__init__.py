"""The napari panel. Nothing else in the package imports napari or Qt."""
