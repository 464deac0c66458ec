"""The slides that one run keeps open."""

from collections import OrderedDict
from collections.abc import Callable
from threading import Lock

from napari_noisyseg.slides.slide import Slide, SlideHeader

_MAX_PIXELS = 32_000_000
"""An open bitmap keeps its decoded pixels, 3 bytes each."""
_PYRAMID_COST = 2_000_000
"""An open pyramid keeps only its tile index and its overview, which take about as much as this many pixels."""


class SlideCache:
    """Every header that was read, and the most recently used slides. It is thread-safe."""

    def __init__(self) -> None:
        self.headers: dict[str, SlideHeader] = {}
        self._slides: OrderedDict[str, tuple[Slide, int]] = OrderedDict()
        self._total_cost, self._lock = 0, Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """No slide can be pickled, so a worker starts with an empty cache."""
        return SlideCache, ()

    def get_or_open(self, key: str, open_slide: Callable[[], Slide]) -> Slide:
        """Return the slide cached under `key`, or else the result of `open_slide`."""
        slide = self.release_slide(key) or open_slide()
        cost = _PYRAMID_COST if len(slide.levels) > 1 else slide.pixel_count
        self.headers[key] = slide.header
        with self._lock:
            self._slides[key], self._total_cost = (slide, cost), self._total_cost + cost
            while self._total_cost > _MAX_PIXELS and len(self._slides) > 1:
                self._total_cost -= self._slides.popitem(last=False)[1][1]
        return slide

    def release_slide(self, key: str) -> Slide | None:
        """Remove the slide cached under `key`, and return it."""
        with self._lock:
            slide, cost = self._slides.pop(key, (None, 0))
            self._total_cost -= cost
        return slide
