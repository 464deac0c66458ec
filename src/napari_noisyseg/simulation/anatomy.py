"""The structure of a muscle section: the class and the dye uptake of each pixel."""

from dataclasses import dataclass

import numpy as np

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import FIBROSIS, OTHER, PARENCHYMA
from napari_noisyseg.simulation.textures import generate_ellipses, generate_smooth_noise, generate_voronoi_cells

MAX_EMBEDDED_NUCLEUS_RADIUS = 6.0
"""Radius in pixels. A smaller nucleus in collagen is labelled as collagen; a larger one as a cell."""


@dataclass(frozen=True)
class Anatomy:
    truth: Labels
    fat_mask: Array
    """True where class `other` is a fat cell, not a cleft or glass."""
    uptake: Array
    """(height, width, 3): uptake of the muscle, collagen and nuclear dyes, where 1 is typical."""


def generate_muscle(
    rng: np.random.Generator,
    shape: tuple[int, int],
    *,
    severity: float,
    fibre_size: float = 48,
    elongation: float = 1,
    fat: float = 0.02,
    glass: float = 0.05,
) -> Anatomy:
    """Generate fibres in fascicles, with collagen, shrinkage clefts, fat, nuclei, necrosis and infiltrate.

    `severity` ranges from 0 (no collagen) to 1 (scarred). `fibre_size` is in pixels, and `elongation` is the aspect
    ratio. `fat` is the fraction of fibres replaced; `glass` is about the fraction of `shape` outside the section.
    """

    def draw_noise(grain_size: float) -> Array:
        return generate_smooth_noise(rng, shape, max(grain_size, 1))

    scale = (fibre_size / 48) ** 0.7
    angle = rng.uniform(0, np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    stretch = rotation * [1, 1 / elongation]
    warps = [fibre_size * (0.07 * draw_noise(fibre_size) + 0.35 * draw_noise(5 * fibre_size)) for _ in shape]
    points = np.moveaxis(np.indices(shape) + warps, 0, -1)
    fibre_ids, wall_distance = generate_voronoi_cells(rng, points, fibre_size, stretch)
    _, fascicle_distance = generate_voronoi_cells(rng, points, 6 * fibre_size, stretch)
    fibre_count = int(fibre_ids.max()) + 1
    scar = np.exp(rng.uniform(0.3, 0.9) * draw_noise(3 * fibre_size) + 0.15 * draw_noise(fibre_size / 3))
    endomysium = scale * scar * (severity > 0) * (rng.uniform(0.15, 0.5) + 4 * severity**1.5)
    perimysium = scale * 14 * severity * np.exp(0.6 * draw_noise(3 * fibre_size))
    depth = np.minimum(wall_distance - endomysium, fascicle_distance - perimysium)
    collagen = (depth < 0) & (severity > 0)

    shrinkage = scale * rng.uniform(0.3, 2.2) * np.maximum(draw_noise(2 * fibre_size) + rng.uniform(-1, 1), 0)
    tear = fascicle_distance < scale * rng.uniform(0, 7) * (draw_noise(4 * fibre_size) - 0.4)
    glass_threshold = np.inf if glass == 0 else 1.9 - 3.6 * glass
    outside = draw_noise(max(9 * fibre_size, 200)) + 0.02 * draw_noise(9) > glass_threshold
    fat_mask = (rng.random(fibre_count).astype(np.float32)[fibre_ids] < fat) & ~collagen & ~tear & ~outside
    strands = np.sin(fascicle_distance / rng.uniform(0.6, 1.8) + 2.2 * draw_noise(14)) * 0.6 + 0.6 * draw_noise(2.5)
    gaps = np.sin(fascicle_distance / (2.5 * scale) + 2 * draw_noise(25)) * 0.6 + 0.5 * draw_noise(9)
    loose = collagen & (gaps + 0.7 * draw_noise(2 * fibre_size) > rng.uniform(1.3, 4.5)) & (depth < -2)
    empty = (~collagen & (depth < shrinkage)) | tear | outside | fat_mask | loose

    # A dense infiltrate is cellular, not collagen, so it takes the class of the muscle that it replaces.
    infiltrate = (draw_noise(1.5 * fibre_size) > rng.uniform(2, 4.5)) & ~empty & (depth > -3 * scale)
    collagen &= ~empty & ~infiltrate
    muscle = ~empty & ~collagen
    necrotic = (rng.random(fibre_count).astype(np.float32)[fibre_ids] < rng.uniform(0, 0.08)) & (severity > 0)

    # Half of all sections are rough: cracked fibres, coarse fibrils, and scars full of cells.
    roughness = max(rng.uniform(-1, 1), 0) ** 0.5
    grain = rng.uniform(0.02, 0.12 + 0.25 * roughness) * draw_noise(rng.uniform(1, 3))
    grain = np.exp(grain + 0.05 * roughness * draw_noise(12))
    cracks = np.exp(-((draw_noise(rng.uniform(4, 12)) / 0.17) ** 2)) * np.clip(draw_noise(7) + 0.4, 0, 1) * (depth > 2)
    fibre = rng.lognormal(0, rng.uniform(0.03, 0.22), fibre_count).astype(np.float32)[fibre_ids] * grain
    fibre *= (1 - roughness * rng.uniform(0, 1) * cracks) * np.exp(0.25 * roughness * draw_noise(fibre_size / 2))
    fibrils = rng.uniform(0.1, 0.4) * draw_noise(1.5 * fibre_size)
    fibrils = np.exp(fibrils + rng.uniform(0.05, 0.25 + roughness / 2) * strands)
    # Thin sheaths hold less dye than thick septa.
    fibrils *= 1 - rng.uniform(0, 0.55) * np.exp(np.minimum(depth, 0) / (3 * scale))
    cells = draw_noise(fibre_size) * 0.7 + rng.uniform(0, 1) * draw_noise(rng.uniform(2, 9) * scale) + 0.5
    cytoplasm = rng.uniform(0, 0.12 + 0.13 * roughness) * np.clip(cells, 0, 2) * np.minimum(fibrils, 1)
    tint = rng.uniform(0, rng.uniform(0, 0.08), fibre_count).astype(np.float32)[fibre_ids] * (severity > 0)
    membrane, pale = (wall_distance < 1) & fat_mask, necrotic | infiltrate

    muscle_dye = muscle * fibre * np.where(pale, 0.55, 1) + collagen * cytoplasm + 0.2 * membrane
    collagen_dye = collagen * fibrils + muscle * grain * np.where(pale, rng.uniform(0.1, 0.3), tint)
    radius = rng.uniform(1.8, 3.8) * scale
    crowding = np.where(collagen, rng.uniform(0.5, 4 + 7 * roughness), np.where(depth < 2 * radius, 2.5, 0.25))
    probability = ~empty * (crowding + 30 * infiltrate) * rng.uniform(0.002, 0.009) / radius**2
    nuclei = generate_ellipses(rng, probability, radius) * ~empty * grain
    attenuation = 1 - rng.uniform(0, 0.8) * np.minimum(nuclei, 1)
    uptake = np.dstack([muscle_dye * attenuation, collagen_dye * attenuation, nuclei])
    if radius > MAX_EMBEDDED_NUCLEUS_RADIUS:
        collagen &= nuclei < 0.3
    truth = np.select([empty, collagen], [OTHER, FIBROSIS], PARENCHYMA).astype(np.uint8)
    return Anatomy(truth, fat_mask, np.maximum(uptake, 0).astype(np.float32))
