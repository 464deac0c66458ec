"""Generated slides of each stain, kept as memory-mapped arrays so that worker processes share them."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np

from napari_noisyseg.registry import STAINS, UNSUPPORTED_STAINS
from napari_noisyseg.simulation.fields import Specimen, sample_specimen
from napari_noisyseg.training.synthetic_fields import SyntheticFields, simulate_slide

_FIELD_SIZE = 112
_POOL_SIZE = 40
"""How many recent specimens a slide's further fields are drawn from."""
_SLIDE_COUNTS = [7] * len(STAINS) + [1] * len(UNSUPPORTED_STAINS)
"""Generating a specimen is slow, so each is stained this many times."""


def generate_dataset(specimen_count: int, seed: int = 0, export_probability: float = 0) -> list[SyntheticFields]:
    """Return the fields of each of `STAINS` and then of `UNSUPPORTED_STAINS`, from `specimen_count` specimens.

    `export_probability` is that of a slide having been exported through a scanner's colour profile.
    """
    rng, pool = np.random.default_rng(seed), list[Specimen]()
    samplers = [stain.colour_sampler for stain in (*STAINS.values(), *UNSUPPORTED_STAINS)]
    slides: list[list[SyntheticFields]] = [[] for _ in samplers]
    for _ in range(specimen_count):
        pool = [sample_specimen(rng, _FIELD_SIZE), *pool[:_POOL_SIZE]]
        for sampler, slide_count, stain_slides in zip(samplers, _SLIDE_COUNTS, slides, strict=True):
            for _ in range(slide_count):
                indices = rng.integers(len(pool), size=rng.choice(3, p=[0.55, 0.35, 0.1]))
                stain_slides.append(
                    simulate_slide(rng, [pool[index] for index in (0, *indices)], sampler, export_probability)
                )
    return [SyntheticFields.concatenate_fields(slides.pop(0)) for _ in samplers]


def write_dataset(parts: Sequence[list[SyntheticFields]], directory: Path) -> None:
    """Write the concatenation of `parts`, each a result of `generate_dataset`, into `directory`."""
    for index, stain_parts in enumerate(zip(*parts, strict=True)):
        for field in fields(SyntheticFields):
            arrays = [getattr(part, field.name) for part in stain_parts]
            np.save(directory / f"{index}-{field.name}.npy", np.concatenate(arrays))


def open_dataset(directory: Path) -> list[SyntheticFields]:
    """Return what `write_dataset` wrote into `directory`, memory-mapped."""
    return [
        SyntheticFields(*(np.load(directory / f"{index}-{field.name}.npy", "r") for field in fields(SyntheticFields)))
        for index in range(len(_SLIDE_COUNTS))
    ]
