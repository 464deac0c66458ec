"""Joins the objects of separate tiles into those of a slide."""

from collections.abc import Mapping

import numpy as np

from napari_noisyseg.instances.instances import Instances
from napari_noisyseg.tiling import Window


def stitch_instances(tile_instances: Mapping[Window, Instances]) -> Instances:
    """Take each object from the tile that holds its centroid, and assign ids by centroid, row by row.

    `tile_instances` has at least one tile. The tiles do not overlap, and their order does not affect the result.
    """
    digests = sorted({instances.provenance for instances in tile_instances.values()})
    if len(digests) != 1:
        raise ValueError(f"tile_instances must share one provenance digest, but has {digests}.")
    objects = tuple(
        instance
        for tile, instances in tile_instances.items()
        for instance in instances.objects
        if instance.is_owned_by(tile)
    )
    table = Instances(objects, digests[0]).table
    # Objects with equal centroids come from one tile, so the stable sort orders them independently of the others.
    order = np.lexsort((table["centroid_column"], table["centroid_row"]))
    return Instances(tuple(objects[index] for index in order), digests[0])
