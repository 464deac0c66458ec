"""Cellular organs: liver, kidney and glands, lung, and stroma. Class 1 is their parenchyma."""

import numpy as np
from scipy.ndimage import gaussian_filter

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import FIBROSIS, OTHER, PARENCHYMA
from napari_noisyseg.simulation.anatomy import MAX_EMBEDDED_NUCLEUS_RADIUS, Anatomy
from napari_noisyseg.simulation.textures import (
    generate_ellipses,
    generate_smooth_noise,
    generate_streak_noise,
    generate_voronoi_cells,
    sample_log_uniform,
)

ORGANS = ("liver", "kidney", "lung", "stroma")
_MIN_COLLAGEN_UPTAKE = 0.22
"""Relative to typical uptake. Annotators exclude fainter collagen."""


class _TextureSampler:
    """Random textures that share one warped coordinate system. Lengths are in units of `cell_size`."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, int], cell_size: float) -> None:
        self.rng, self.shape, self.size = rng, shape, cell_size
        angle = rng.uniform(0, np.pi)
        self.rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        warps = [cell_size * (0.12 * self.draw_noise(0.9) + 0.6 * self.draw_noise(5)) for _ in shape]
        self.points = np.moveaxis(np.indices(shape) + warps, 0, -1)

    def draw_noise(self, width: float) -> Array:
        """Return smooth noise with a grain of `width` cells."""
        return generate_smooth_noise(self.rng, self.shape, max(width * self.size, 1))

    def draw_units(self, width: float) -> tuple[Array, Array]:
        """Return each pixel's unit id and wall distance, for lobules, tubules or alveoli of `width` cells."""
        stretch = self.rotation * [1, 1 / max(self.rng.uniform(0, 2.5), 1)]
        unit_ids, wall_distance = generate_voronoi_cells(self.rng, self.points, width * self.size, stretch)
        return unit_ids, wall_distance / self.size

    def draw_ellipses(self, count: Array | float, radius: float, max_elongation: float = 1.7) -> Array:
        """Return about `count` ellipses per cell area, of `radius` cells."""
        probability = np.broadcast_to(count / self.size**2, self.shape)
        return generate_ellipses(self.rng, probability, radius * self.size, max_elongation=max_elongation)

    def draw_fibres(self, wall_distance: Array | None) -> Array:
        """Return the uptake of wavy collagen bundles, which follow the contours of `wall_distance` if given."""
        rng = self.rng
        across, along = np.moveaxis(self.points @ self.rotation / self.size, -1, 0)
        waves = rng.uniform(0.02, 0.3) * self.draw_noise(rng.uniform(0.6, 2))
        across = (across if wall_distance is None else wall_distance) + waves
        width = max(sample_log_uniform(rng, 0.06, 0.45), 1.3 / self.size)
        strands = generate_streak_noise(rng, across / width, along / (width * rng.uniform(3, 12)))
        packing = rng.uniform(0, 3) + rng.uniform(0, 0.9) * self.draw_noise(rng.uniform(1.5, 5))
        present = np.clip((strands + packing) * rng.uniform(0.7, 2.5), 0, 1)
        log_uptake = rng.uniform(0.05, 0.4) * strands + rng.uniform(0.1, 0.45) * self.draw_noise(2.5)
        return np.asarray(present * np.exp(log_uptake))


def _sample_layout(sampler: _TextureSampler, organ: str, severity: float) -> tuple[Array, Array, Array | None]:
    """Return the parenchyma mask, the connective tissue mask, and the wall distance that orients its fibres."""
    rng, draw_noise = sampler.rng, sampler.draw_noise
    scar = np.exp(rng.uniform(0.3, 0.9) * draw_noise(4) + 0.2 * draw_noise(0.6))
    if organ == "stroma":
        nests = draw_noise(rng.uniform(1.5, 4)) + 0.2 * draw_noise(0.6) - rng.uniform(-0.5, 1) - 2 * (severity - 0.4)
        return nests > rng.uniform(0, 0.2), nests < 0, None
    if organ == "liver":
        _, wall_distance = sampler.draw_units(rng.uniform(4, 12))
        septa = wall_distance < 1.6 * severity**1.5 * scar - rng.uniform(0, 0.3)
        plates = abs(draw_noise(rng.uniform(1, 2)))
        sinusoids = plates < rng.uniform(0, 0.2) * np.clip(draw_noise(1.5) + 0.5, 0, 2)
        # Pericellular fibrosis runs along the sinusoids.
        septa |= plates < 0.3 * severity * max(rng.uniform(-1, 1), 0) * scar
        return ~septa & ~sinusoids, septa, wall_distance if rng.random() < 0.6 else None
    unit_ids, wall_distance = sampler.draw_units(rng.uniform(2.5, 7))
    interstitium = (0.04 + (0.9 if organ == "kidney" else 0.45) * severity**1.3) * scar
    if organ == "lung":
        interstitium -= rng.uniform(0.03, 0.15)
    mean_lining = rng.uniform(0.4, 1.3) if organ == "kidney" else sample_log_uniform(rng, 0.12, 0.9)
    lining = mean_lining * np.exp(0.3 * draw_noise(0.6) + 0.35 * draw_noise(3))
    filled = (rng.random(unit_ids.max() + 1) < rng.uniform(0, 0.4))[unit_ids]
    depth = wall_distance - interstitium
    gap = max(rng.uniform(-0.1, 0.1), 0) * draw_noise(2)
    return (depth >= np.maximum(gap, 0)) & ((depth < lining) | filled), depth < 0, wall_distance


def add_loose_interstitium(rng: np.random.Generator, muscle: Anatomy, cell_size: float) -> Anatomy:
    """Return `muscle` with its collagen split into strands, among gaps and small cells scaled to `cell_size` pixels."""
    sampler, connective = _TextureSampler(rng, muscle.truth.shape, cell_size), muscle.truth == FIBROSIS
    fibres = sampler.draw_fibres(None)
    crowding = sample_log_uniform(rng, 0.1, 2) * np.exp(0.8 * sampler.draw_noise(3))
    crowding *= gaussian_filter(1.0 * connective, 2) > 0.1
    free_cells = sampler.draw_ellipses(crowding, rng.uniform(0.1, 0.22), rng.uniform(1.4, 3))
    cells = (free_cells > 0.25) & (muscle.truth != PARENCHYMA) & ~muscle.fat_mask
    nuclei = np.clip(free_cells * rng.uniform(0, 1.6) - rng.uniform(0, 0.4), 0, 1.3)
    uptake = muscle.uptake * np.where(connective, np.minimum(fibres, 1.2), 1)[..., None]
    uptake[cells] = np.dstack([free_cells * rng.uniform(0.2, 0.9), 0.1 * fibres, nuclei])[cells]
    gaps = connective & (fibres < _MIN_COLLAGEN_UPTAKE)
    truth = np.select([cells, gaps], [PARENCHYMA, OTHER], muscle.truth.astype(int))
    return Anatomy(truth.astype(np.uint8), muscle.fat_mask, uptake)


def generate_organ(
    rng: np.random.Generator, shape: tuple[int, int], organ: str, *, severity: float, cell_size: float = 28
) -> Anatomy:
    """Generate `organ`, one of `ORGANS`. `severity` ranges from 0 (no collagen) to 1; `cell_size` is in pixels."""
    sampler = _TextureSampler(rng, shape, cell_size)
    draw_noise = sampler.draw_noise
    parenchyma, connective, wall_distance = _sample_layout(sampler, organ, severity)
    if severity == 0:
        parenchyma = parenchyma | (connective & (draw_noise(2) > rng.uniform(-2, 0)))
        connective = np.zeros(shape, bool)
    fat = sampler.draw_ellipses(max(rng.uniform(-0.1, 0.1), 0), rng.uniform(0.4, 1.3), 1.15) > 0.25
    vacuoles = sampler.draw_ellipses(parenchyma * max(rng.uniform(-1.5, 1.5), 0), rng.uniform(0.06, 0.2), 1.2) > 0.3
    outside = draw_noise(12) + 0.05 * draw_noise(0.5) > rng.uniform(0.3, 5)
    solid = ~(fat | vacuoles | outside)

    # Free cells in the connective tissue, and their nuclei, are labelled as parenchyma.
    crowding = sample_log_uniform(rng, 0.03, 2) * np.exp(0.8 * draw_noise(3))
    free_cells = sampler.draw_ellipses(crowding * connective, rng.uniform(0.12, 0.26), rng.uniform(1.4, 3))
    cells = (parenchyma | (free_cells > 0.25)) & solid
    cell_ids, _ = sampler.draw_units(1)
    cytoplasm = rng.lognormal(0, rng.uniform(0.05, 0.35), cell_ids.max() + 1)[cell_ids]
    grain = rng.uniform(0.05, 0.3) * draw_noise(rng.uniform(0.04, 0.15)) + rng.uniform(0, 0.25) * draw_noise(0.4)
    cytoplasm *= np.exp(grain + rng.uniform(0, 0.3) * draw_noise(4))
    radius = rng.uniform(0.12, 0.26)
    nuclei = sampler.draw_ellipses(parenchyma * sample_log_uniform(rng, 0.4, 2.5), radius) * cells
    nuclei = np.maximum(nuclei, np.clip(free_cells * rng.uniform(0.5, 2) - rng.uniform(0, 0.6), 0, 1.3) * cells)
    spindle = rng.uniform(0.07, 0.14)
    fibroblasts = sampler.draw_ellipses(connective * rng.uniform(0, 0.4), spindle, max_elongation=3) * solid
    nuclei = np.maximum(nuclei, fibroblasts) * np.exp(rng.uniform(0.05, 0.35) * draw_noise(0.07))

    fibres = sampler.draw_fibres(wall_distance) * connective * solid * ~cells
    collagen = fibres > _MIN_COLLAGEN_UPTAKE
    if spindle * cell_size > MAX_EMBEDDED_NUCLEUS_RADIUS / 2:
        cells |= fibroblasts > 0.3
    cells |= (fibroblasts > 0.3) & ~collagen
    attenuation = 1 - rng.uniform(0, 0.8) * np.minimum(nuclei, 1)
    uptake = np.dstack([cytoplasm * cells * attenuation, fibres * attenuation, nuclei]).astype(np.float32)
    # A section has thickness, so neighbouring tissues overlap where their border is oblique.
    overlap = rng.uniform(0, 0.05) * cell_size
    truth = np.select([cells, collagen], [PARENCHYMA, FIBROSIS], OTHER).astype(np.uint8)
    return Anatomy(truth, fat, gaussian_filter(uptake, (overlap, overlap, 0)))
