"""Errors that a user can correct. Their messages give the cause and the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class NoisysegError(Exception):
    """An invalid argument or input. It is shown as a message, never as a traceback."""


class SlideError(NoisysegError):
    """One image cannot be measured. The run continues with the other images."""


class UnknownStainError(NoisysegError):
    """The images do not settle which stain they show, so the user must name it."""


class RunInterruptedError(NoisysegError):
    """A run cannot continue. Its finished results are kept, and the same call resumes it."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. torch raises a `RuntimeError`, worded by device."""
    pattern = "out of memory|can't allocate memory|not enough memory|_alloc_failed|invalid buffer size|bad allocation"
    if isinstance(error, RuntimeError):
        return bool(re.search(pattern, str(error), re.IGNORECASE))
    return isinstance(error, MemoryError)


def get_user_message(error: BaseException) -> str | None:
    """Return the message to show for `error`, or None if it is an internal error."""
    if isinstance(error, NoisysegError):
        return str(error)
    if is_out_of_memory(error):
        return "There was not enough memory. Close other programs, or choose the device 'cpu', and try again."
    if isinstance(error, RuntimeError) and "no kernel image" in str(error):
        return "This build of PyTorch does not support the GPU. Choose the device 'cpu', or install one that does."
    if isinstance(error, OSError):
        return f"{error.filename or 'A file'} cannot be read or written: {error.strerror or error}."
    return None


def describe_error(error: Exception) -> str:
    """Return the status of an image that failed with `error`."""
    return get_user_message(error) or f"An internal error stopped this image ({type(error).__name__}: {error})."


@contextmanager
def wrap_image_errors() -> Iterator[None]:
    """Turn an unexpected failure in the work on one image into a `SlideError`, so that the other images go on."""
    try:
        yield
    except NoisysegError:
        raise
    except Exception as error:
        raise SlideError(describe_error(error)) from error
