"""Batching of requests from many decoding threads onto one GPU."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.errors import is_out_of_memory

_MAX_BATCH_SIZE = 16
_gpu_executor = ThreadPoolExecutor(1, "noisyseg GPU")


def call_on_gpu_thread[T](function: Callable[[], T]) -> T:
    """Return `function()`, run on the one GPU thread: cuDNN caches plans per thread, and MPS is not thread-safe."""
    return _gpu_executor.submit(function).result()


class GpuBatcher:
    """Passes pending images of one shape to `predict_batch` whenever the GPU is idle. Never waits to fill a batch."""

    def __init__(self, predict_batch: Callable[[Sequence[Array]], Labels]) -> None:
        self._predict_batch = predict_batch
        self._max_batch_size = _MAX_BATCH_SIZE  # Halved whenever memory runs out.
        self._pending_requests: dict[Future[Labels], Array] = {}

    def __call__(self, pixels: Array) -> Labels:
        request: Future[Labels] = Future()
        self._pending_requests[request] = pixels
        _gpu_executor.submit(self._serve_request, request)
        return request.result()

    def _serve_request(self, request: Future[Labels]) -> None:
        while not request.done():
            pending = self._pending_requests.copy()
            same_shape = [future for future, pixels in pending.items() if pixels.shape == pending[request].shape]
            # Powers of two, so that cuDNN has few shapes to plan.
            batch = same_shape[: min(1 << len(same_shape).bit_length() - 1, self._max_batch_size)]
            try:
                batch_labels = self._predict_batch([pending[future] for future in batch])
            except Exception as error:
                if is_out_of_memory(error) and len(batch) > 1:
                    self._max_batch_size = len(batch) // 2
                    continue
                for future in batch:
                    future.set_exception(error)
            else:
                for future, labels in zip(batch, batch_labels, strict=True):
                    future.set_result(labels)
            for future in batch:
                del self._pending_requests[future]
