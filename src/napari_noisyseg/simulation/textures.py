"""Random textures for synthetic tissue."""

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.spatial import cKDTree

from napari_noisyseg.arrays import Array


def generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, int], grain_size: float) -> Array:
    """Return float32 noise of `shape` with a standard deviation near 1 and a grain of `grain_size` pixels."""
    coarse = rng.standard_normal((int(shape[0] / grain_size) + 3, int(shape[1] / grain_size) + 3), dtype=np.float32)
    box = (1, 1, 1 + shape[1] / grain_size, 1 + shape[0] / grain_size)
    return np.asarray(Image.fromarray(1.15 * coarse).resize(shape[::-1], Image.Resampling.BICUBIC, box))


def generate_voronoi_cells(rng: np.random.Generator, points: Array, size: float, stretch: Array) -> tuple[Array, Array]:
    """Return each pixel's Voronoi cell id, and its distance in pixels from that cell's rounded wall.

    `points` is (height, width, 2). Cells are `size` pixels wide after multiplication by the (2, 2) matrix `stretch`.
    """
    coordinates = points.reshape(-1, 2) @ stretch
    low, high = coordinates.min(0) - size, coordinates.max(0) + size
    grid = np.stack(np.meshgrid(*(np.arange(a, b + size, size) for a, b in zip(low, high, strict=True))), -1)
    seeds = grid.reshape(-1, 2) + rng.uniform(-0.55, 0.55, (grid.size // 2, 2)) * size
    distance, nearest = cKDTree(seeds).query(coordinates, k=3)
    normals = (seeds[nearest[:, 1:]] - seeds[nearest[:, :1]]) @ stretch.T
    walls = (distance[:, 1:] ** 2 - distance[:, :1] ** 2) / (2 * np.hypot(normals[..., 0], normals[..., 1]))
    rounding = rng.uniform(0.02, 0.25) * size
    corner = np.maximum(rounding - abs(walls[:, 0] - walls[:, 1]), 0) ** 2 / (4 * rounding)
    wall_distance = np.maximum(np.minimum(walls[:, 0], walls[:, 1]) - corner * rng.uniform(0, 1), 0)
    return nearest[:, 0].reshape(points.shape[:2]), wall_distance.reshape(points.shape[:2]).astype(np.float32)


def generate_ellipses(
    rng: np.random.Generator, probability: Array, radius: float, *, max_elongation: float = 1.7
) -> Array:
    """Return a float32 image of ellipses of about `radius` pixels, centred on each pixel with its `probability`."""
    margin = int(max(2.5, 1.3 * max_elongation) * radius) + 2
    y, x = np.mgrid[-margin : margin + 1, -margin : margin + 1]
    image = np.zeros(np.add(probability.shape, 2 * margin), np.float32)
    for top, left in np.argwhere(rng.random(probability.shape) < probability):
        angle, length, size, intensity = rng.uniform((0, 1, 0.7, 0.5), (np.pi, max_elongation, 1.2, 1.3))
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        ellipse = intensity * np.clip(radius * size + 0.5 - np.hypot(along / length, across * length**0.5), 0, 1)
        patch = image[top : top + len(y), left : left + len(x)]
        np.maximum(patch, ellipse, out=patch)
    return image[margin:-margin, margin:-margin]


def generate_streak_noise(rng: np.random.Generator, across: Array, along: Array) -> Array:
    """Return noise with a standard deviation near 1 and a grain of 1 in the coordinates `across` and `along`."""
    lattice = rng.standard_normal((48, 48), dtype=np.float32)
    return np.asarray(1.5 * map_coordinates(lattice, [across % 47, along % 47], order=1))


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample between `low` and `high`, uniformly in the logarithm."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
