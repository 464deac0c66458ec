"""Every option that affects a result, with its default, shared by the panel, the command and the model file."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from napari_noisyseg.classes import TRICHROME_CLASSES, ClassSchema, is_name_in, is_same_name
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.registry import METHODS, SOURCES, STAINS, Method

Device = Literal["auto", "cpu", "cuda", "mps"]
MaskFormat = Literal["png", "ome-zarr", "ome-tiff", "geojson", "none"]

MAX_CLASS_COUNT = 16
RUNTIME_SETTINGS = {"device", "pixel_size", "outside", "check_stain"}
"""The settings that may differ between training a model and applying it."""


class Settings(BaseModel):
    """Validated on creation; an invalid value raises `NoisysegError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    method: str = "antn"
    stain: str | None = None
    """None detects it from the images. A trained model's settings name the one that was detected."""
    classes: tuple[str, ...] = Field(TRICHROME_CLASSES, min_length=2, max_length=MAX_CLASS_COUNT)
    roles: bool = True
    """False disables the roles of `NAME,fibrosis,other`, so that only the user's labels define the classes."""
    sources: tuple[str, ...] | None = None
    """The built-in sources that a network learns from; None lets `get_built_in_sources` choose."""
    outside: str | None = None
    """The class of everything outside enclosing boxes; None makes boxes examples."""
    pixel_size: float | None = Field(None, ge=0.01, le=1000)
    """In µm; overrides the file's."""
    resolution: float | None = Field(None, ge=0.05, le=1000)
    """The pixel size to train at, in µm; None is about 0.5, or that of most of the images if they are coarser."""
    seed: int = Field(0, ge=0, lt=2**32)
    device: Device = "auto"
    recipe: Literal["default", "thesis"] = "default"
    """`thesis` is the published schedule and 64-channel U-Net, with none of our additions."""
    steps: int | None = Field(None, ge=1, le=10_000_000)
    """Training steps of a network; None is the recipe's default."""
    reference: bool = True
    """Whether ANTN on trichrome starts from, and is anchored to, the stain's reference network."""
    features: Literal["auto", "colour", "context", "hsv"] = "auto"
    """The inputs of logistic regression. `auto` adds context to colour, except with example boxes."""
    reinhard: bool = False
    check_stain: bool = True

    def __init__(self, **choices: Any) -> None:
        try:
            super().__init__(**choices)
        except ValidationError as error:
            detail = error.errors()[0]
            reason = detail["msg"].removeprefix("Value error, ")
            raise NoisysegError(f"{detail['loc'][0]} cannot be {detail['input']!r}: {reason}.") from None

    @classmethod
    def from_stored_fields(cls, fields: dict[str, Any]) -> "Settings":
        """Load `fields` of a model file or run directory. In format 1, only classes beginning with muscle had roles."""
        classes = fields.get("classes", TRICHROME_CLASSES)
        roles = not ClassSchema.from_names(classes).has_roles or classes[0] == TRICHROME_CLASSES[0]
        return cls(**{"roles": roles} | fields)

    @field_validator("method")
    @classmethod
    def _validate_method(cls, name: str) -> str:
        return _validate_choice(name, METHODS)

    @field_validator("stain")
    @classmethod
    def _validate_stain(cls, name: str | None) -> str | None:
        return None if name is None else _validate_choice(name, STAINS)

    @field_validator("sources")
    @classmethod
    def _validate_sources(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple(_validate_choice(name, SOURCES) for name in names)

    @field_validator("classes")
    @classmethod
    def _normalise_classes(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.strip() for name in classes)
        folded = tuple(name.casefold() for name in names)
        if "" in names or len(set(folded)) < len(names) or any("," in name for name in names):
            raise ValueError("each class needs a name of its own, without commas")
        if not ClassSchema.from_names(names).has_roles:
            return names
        # Columns are named after these, so their case must not vary.
        parenchyma = TRICHROME_CLASSES[0] if folded[0] == TRICHROME_CLASSES[0] else names[0]
        return parenchyma, *TRICHROME_CLASSES[1:], *names[3:]

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.outside is not None:
            self.get_class_id(self.outside)
        if not self.is_trichrome and (self.sources or self.method in SOURCES):
            raise NoisysegError(
                "K-Means, Otsu and unmixing need classes that begin NAME,fibrosis,other, "
                f"not {','.join(self.classes)}. Give boxes or label images instead."
            )
        return self

    @property
    def class_schema(self) -> ClassSchema:
        return ClassSchema.from_names(self.classes) if self.roles else ClassSchema(self.classes, False)

    @property
    def is_trichrome(self) -> bool:
        """Whether the images are of a collagen stain, and the classes have their roles."""
        return self.class_schema.has_roles

    @property
    def algorithm(self) -> Method:
        return METHODS[self.method]

    @property
    def uses_clear_space_features(self) -> bool:
        """True only with extra classes: no other class needs these features, and they slow prediction."""
        return bool(self.class_schema.extra_classes)

    @property
    def channel_count(self) -> int:
        return 5 if self.uses_clear_space_features else 3

    @property
    def starts_from_reference(self) -> bool:
        return self.algorithm.is_pretrained and self.is_trichrome and self.reference and self.recipe == "default"

    def replace_fields(self, **choices: Any) -> "Settings":
        """Return a validated copy with the fields in `choices` replaced."""
        return Settings(**self.model_dump() | choices)

    def replace_classes(self, classes: Sequence[str]) -> "Settings":
        """Return a copy with `classes`. Only the settings that conflict with them are reset to their defaults."""
        defaults = Settings(classes=classes, roles=self.roles)
        choices: dict[str, Any] = {"classes": classes}
        if self.outside and not is_name_in(self.outside, classes):
            choices["outside"] = None
        if not defaults.is_trichrome:
            choices |= {"sources": None, "method": defaults.method if self.method in SOURCES else self.method}
        return self.replace_fields(**choices)

    def replace_class_name(self, index: int, name: str) -> "Settings":
        """Return a copy in which the class at the zero-based `index` is called `name`."""
        renamed = self.replace_classes([*self.classes[:index], name, *self.classes[index + 1 :]])
        was_outside = self.outside is not None and is_same_name(self.outside, self.classes[index])
        return renamed.replace_fields(outside=renamed.classes[index]) if was_outside else renamed

    def get_class_id(self, name: str) -> int:
        """Return the one-based id of the class `name`."""
        for class_id, class_name in enumerate(self.classes, 1):
            if is_same_name(class_name, name):
                return class_id
        class_names = ", ".join(self.classes)
        raise NoisysegError(f"{name!r} is not one of the classes ({class_names}). Add it to them, or rename it.")

    def get_built_in_sources(self, *, has_label_images: bool) -> tuple[str, ...]:
        """Return the built-in sources to train on. By default there are none if `has_label_images`."""
        if not self.is_trichrome or self.method in SOURCES:
            return ()
        if self.sources is not None:
            return tuple(dict.fromkeys(self.sources))
        if has_label_images:
            return ()
        return SOURCES if self.algorithm.default_sources is None else self.algorithm.default_sources


def _validate_choice(name: str, choices: Collection[str]) -> str:
    if name not in choices:
        raise ValueError(f"choose from {', '.join(choices)}")
    return name
