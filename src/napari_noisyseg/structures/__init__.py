"""Detectors of artefacts and of structures such as fat cells, blood and vessels."""
