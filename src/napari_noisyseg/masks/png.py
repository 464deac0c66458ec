"""A palette PNG."""

from pathlib import Path
from zlib import Z_RLE

from PIL import Image

from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.progress import Job, Progress

_MICRONS_PER_INCH = 25_400


def write_png(store: MaskStore, path: Path, stage: str) -> Job[None]:
    """Write `store` to `path`, and report progress as `stage`."""
    height, width = store.shape
    image = Image.new("P", (width, height))
    for top in range(0, height, MASK_TILE_SIZE):
        image.paste(Image.fromarray(store.levels[0][top : top + MASK_TILE_SIZE]).convert("P"), (0, top))
        yield Progress(stage, min(top + MASK_TILE_SIZE, height), height)
    image.putpalette(b"".join(bytes.fromhex(colour[1:7]) for colour in ("#000000", *store.colours)).ljust(768, b"\0"))
    dpi = store.microns_per_pixel and (_MICRONS_PER_INCH / store.microns_per_pixel,) * 2
    # A mask consists of long runs, so run-length encoding compresses it well and is fastest.
    image.save(path, "PNG", compress_level=1, compress_type=Z_RLE, dpi=dpi)
