"""Training, segmentation and measurement, shared by the panel, the command and the API. Writes no run directory."""
