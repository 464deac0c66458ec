"""Storage of predicted class ids, and mask file formats."""
