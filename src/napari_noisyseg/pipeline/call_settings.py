"""Resolution of a call's settings from the caller's choices and a saved model or run."""

from collections.abc import Mapping
from typing import Any

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.models.model import Model
from napari_noisyseg.settings import RUNTIME_SETTINGS, Settings


def resolve_settings(
    choices: Mapping[str, Any],
    *,
    model: Model | None = None,
    initial_model: Model | None = None,
    saved_settings: Settings | None = None,
    has_boxes: bool = False,
) -> Settings:
    """Return `choices` applied to the settings of `model`, else of `initial_model`, else to `saved_settings`.

    `model` is not retrained, so a choice that contradicts it raises. Its `outside` applies only if `has_boxes`.
    """
    if model is None:
        base = initial_model.card.settings.replace_fields(steps=None) if initial_model else saved_settings or Settings()
        return base.replace_fields(**{"device": "auto", **choices})
    model_settings = model.card.settings
    call_defaults = {
        "outside": model_settings.outside if has_boxes else None,
        "check_stain": True,
        "pixel_size": saved_settings and saved_settings.pixel_size,
    }
    settings = model_settings.replace_fields(**call_defaults | dict(choices))
    for name in set(choices) - RUNTIME_SETTINGS - {"seed"}:
        if getattr(settings, name) != getattr(model_settings, name):
            raise NoisysegError(
                f"The model was trained with {name}={getattr(model_settings, name)!r}, not {choices[name]!r}. "
                f"Omit {name}, or train a new model."
            )
    return settings


def merge_call_settings(model: Model, settings: Settings) -> Settings:
    """Return the settings of `model`, with the `RUNTIME_SETTINGS` fields taken from `settings`."""
    return model.card.settings.replace_fields(**settings.model_dump(include=RUNTIME_SETTINGS))
