"""A picture as it was saved, and its pixels as a person sees them."""

import base64
import binascii
import hashlib
import io
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms, ImageOps

from lorafit.errors import InputError

type Stamp = list[int] | None  # a file's size and the time of its last change; None if it is missing

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow opens others by running programs
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"}
TOO_MANY_BYTES = f"is larger than {MAX_BYTES >> 20} MiB; save a smaller copy"
TOO_MANY_PIXELS = f"has more than {MAX_PIXELS:,} pixels; save a smaller copy"
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations that swap the width and the height
THUMBNAIL = (160, 160)
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError)


@dataclass(frozen=True)
class Image:
    """A picture. `Image.of` makes one. Two are equal if their files have the same bytes."""

    digest: str
    width: int  # after EXIF's rotation
    height: int
    source: bytes | Path = field(compare=False, repr=False)  # the file's bytes, or where they are
    stamp: Stamp = field(default=None, compare=False, repr=False)  # of that file, when it was read
    goes_by_path: bool = field(default=False, compare=False, repr=False)  # a pickle then holds no bytes

    @classmethod
    def of(cls, value: Any, name: str = "the image") -> "Image":
        """Takes a path, a file's bytes, a data URL or a PIL image. Raises InputError unless all of it decodes."""
        if isinstance(value, Image):
            return value
        try:
            source = _source(value)
            stamp, content = (stamp_of(source), _read(source)) if isinstance(source, Path) else (None, source)
            return cls(hashlib.sha256(content).hexdigest()[:32], *_checked_size(content), source, stamp)
        except InputError as error:
            raise InputError(f"{name} {error}") from None

    @property
    def name(self) -> str:
        """Its file's name, if it came from a file of its own."""
        return self.source.name if isinstance(self.source, Path) and self.source.suffix.lower() in SUFFIXES else "image"

    @property
    def content(self) -> bytes:
        """The file's bytes."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            content = _read(self.source)
        except InputError as error:
            raise InputError(f"The image {self.source} {error}") from None
        if not hashlib.sha256(content).hexdigest().startswith(self.digest):
            raise InputError(f"The image {self.source} has changed since the rows were read.")
        return content

    def to_send(self, to_this_machine: bool) -> "Image":
        """The same image for another process. If that can read the file, it does so only when it needs the pixels."""
        if to_this_machine and isinstance(self.source, Path) and self.stamp and self.stamp == stamp_of(self.source):
            return replace(self, goes_by_path=True)
        return Image(self.digest, self.width, self.height, self.content)

    def pixels(self) -> PIL.Image.Image:
        """The image in RGB: upright, and on white where it is transparent."""
        return _as_seen(_open(self.content))

    def data_url(self) -> str:
        """A data URL that any reader decodes to `pixels()`. It holds the file itself if that needs no conversion."""
        opened = _open(content := self.content)
        is_plain = opened.mode == "RGB" and not opened.has_transparency_data and _orientation(opened) == 1
        if is_plain and opened.format in ("JPEG", "PNG", "WEBP"):
            return _data_url(content, opened.format)
        return _data_url(as_png(_as_seen(opened)), "PNG")

    def thumbnail(self) -> str:
        """A data URL of a few kilobytes, for a page."""
        opened, file = _open(self.content), io.BytesIO()
        opened.draft(None, THUMBNAIL)
        small = _as_seen(opened)
        small.thumbnail(THUMBNAIL)
        small.info.clear()
        small.save(file, "JPEG")
        return _data_url(file.getvalue(), "JPEG")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the bytes, as the ranks of another node may not see the file."""
        return Image, (self.digest, self.width, self.height, self.source if self.goes_by_path else self.content)


def stamp_of(path: str | Path) -> Stamp:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def as_png(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def file_of(picture: PIL.Image.Image) -> bytes:
    """Returns a PIL image as the bytes of a file that loses nothing of what a person sees."""
    if picture.width * picture.height > MAX_PIXELS:
        raise InputError(TOO_MANY_PIXELS)
    try:
        return as_png(_as_seen(picture))
    except DECODING_ERRORS as error:
        raise InputError(f"is damaged: {error}") from None


def _source(value: Any) -> bytes | Path:
    if isinstance(value, PIL.Image.Image):
        return file_of(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str) and value.startswith("data:"):
        header, _, text = value.partition(",")
        try:
            if header.endswith(";base64"):
                return base64.b64decode("".join(text.split()), validate=True)
        except (binascii.Error, ValueError):
            raise InputError("is a data URL whose base64 is damaged") from None
        raise InputError("is a data URL, and must start like data:image/png;base64,")
    if isinstance(value, str | os.PathLike):
        return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111  (Path's raises for an unknown user)
    raise InputError(f"should be a path, bytes, a data URL or a PIL image, not {type(value).__name__}")


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise InputError("is not a file" if path.exists() else "does not exist")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(TOO_MANY_BYTES)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def _open(content: bytes) -> PIL.Image.Image:
    """Reads only the header."""
    return PIL.Image.open(io.BytesIO(content), formats=FORMATS)


def _checked_size(content: bytes) -> tuple[int, int]:
    if len(content) > MAX_BYTES:
        raise InputError(TOO_MANY_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that are refused here
            opened = _open(content)
            width, height = opened.size
            if width * height > MAX_PIXELS:
                raise InputError(TOO_MANY_PIXELS)
            # The further frames of a camera's MPO file are previews and depth maps.
            if getattr(opened, "is_animated", False) and opened.format != "MPO":
                raise InputError("has several frames or pages; save each that is meant as a file of its own")
            is_turned = _orientation(opened) in QUARTER_TURNS and opened.format != "TIFF"  # a TIFF's size is upright
            opened.draft(None, (1, 1))  # a JPEG is then checked several times as fast
            _as_seen(opened)
    except PIL.Image.DecompressionBombError:
        raise InputError(TOO_MANY_PIXELS) from None
    except PIL.UnidentifiedImageError:
        raise InputError("is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file; convert it to one") from None
    except DECODING_ERRORS as error:
        raise InputError(f"is damaged: {error}") from None
    return (height, width) if is_turned else (width, height)


def _orientation(opened: PIL.Image.Image) -> int:
    return opened.getexif().get(ExifTags.Base.Orientation, 1)


def _as_seen(opened: PIL.Image.Image) -> PIL.Image.Image:
    picture = ImageOps.exif_transpose(opened)
    if picture.mode.startswith("I;16"):  # `convert` would clip all but the darkest greys to white
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        try:
            inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture
        except ImageCms.PyCMSError as error:
            raise ValueError(f"its colour profile does not apply ({error})") from None
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _data_url(content: bytes, form: str) -> str:
    return f"data:image/{form.lower()};base64,{base64.b64encode(content).decode()}"
