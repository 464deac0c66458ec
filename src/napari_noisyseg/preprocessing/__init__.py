"""Per-slide analysis: the colour transform, tissue map and stain statistics that precede a model."""
