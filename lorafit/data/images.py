"""Reads the images that rows name: files, bytes, data URLs, and URLs if those are allowed."""

import http.client
import os
import re
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import PIL.Image

from lorafit.data.row import BadRow, is_blank
from lorafit.errors import InputError
from lorafit.models.image import MAX_BYTES, SUFFIXES, Image, Stamp, stamp_of

URL = re.compile(r"(?i)[a-z][a-z0-9+.-]*://")
SOURCE_KEYS = ("bytes", "path", "image", "image_url", "url")  # of `datasets`, verl, transformers and OpenAI
FETCH_SECONDS = 60
LONGEST_PATH = 4096
REMEMBERED = 16
SIGNATURE = re.compile(rb"(?s)\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP")


class UnfitModel(BadRow):
    """The model cannot take a sound row's images. Skipping bad rows does not skip these."""


@dataclass
class ImageReader:
    folder: Path = Path()  # where relative paths start
    fetches_urls: bool = False
    within: tuple[Path, ...] = ()  # if there are any, files must lie under one of these
    refusal: str | None = None  # why the model takes no images
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of the files that were asked for
    _recent: dict[str | bytes, Image] = field(default_factory=dict)

    def read(self, source: Any) -> Image:
        """Raises BadRow unless all of the image decodes."""
        while isinstance(source, dict):
            source = next((source[key] for key in SOURCE_KEYS if not is_blank(source.get(key))), None)
        if source is None or (isinstance(source, str) and not source.strip()):
            raise BadRow("one of the row's images is empty")
        try:
            if not isinstance(source, str | bytes):
                return Image.of(self.folder / source if isinstance(source, os.PathLike) else source)
            if source not in self._recent:  # both sides of a pair ask for it, and often the next rows do
                self._recent = dict(list(self._recent.items())[1 - REMEMBERED :]) | {source: self._image(source)}
        except InputError as error:
            raise BadRow(str(error)) from None
        return self._recent[source]

    def _image(self, source: str | bytes) -> Image:
        if isinstance(source, bytes) or source.startswith("data:"):
            return Image.of(source)
        source = source.strip()
        if source.startswith("file://"):
            source = urllib.request.url2pathname(source.removeprefix("file://"))
        if URL.match(source):
            name = f"the image at {source.partition('?')[0]:.200}"  # a query may hold a key
            return Image.of(self._fetch(source, name), name)
        if len(source) > LONGEST_PATH or "\0" in source:
            raise InputError("an image is text that is no path. Put data:image/png;base64, before one in base64")
        if PureWindowsPath(source).drive and not source.startswith("/"):
            raise InputError(f"the image {source} has a Windows path; give its path from the data file's folder")
        path = (self.folder / os.path.expanduser(source)).absolute()  # noqa: PTH111
        if "\\" in source and stamp_of(path) is None:  # as Windows writes paths
            path = (self.folder / source.replace("\\", "/")).absolute()
        if self.within and not any(path.resolve().is_relative_to(folder.resolve()) for folder in self.within):
            raise InputError(f"the image {path} is not the data set's own; name its folder in data.image_folder")
        self.stamps[str(path)] = stamp_of(path)
        if self.stamps[str(path)] is None and not Path(source).is_absolute():
            hint = "data.image_folder says where relative paths start, and letter case counts"
            raise InputError(f"the image {path} does not exist; {hint}")
        return Image.of(path, f"the image {path}")

    def _fetch(self, url: str, name: str) -> bytes:
        if not url.lower().startswith(("http://", "https://")):
            raise InputError(f"{name} is neither a file nor an http or https URL; download it")
        if not self.fetches_urls:
            raise InputError(f"{name} is not fetched unless data.image_urls is true")
        content, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "lorafit"})
            with urllib.request.urlopen(request, timeout=FETCH_SECONDS) as response:
                while len(content) <= MAX_BYTES and (piece := response.read1(1 << 20)):
                    content += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it takes over {FETCH_SECONDS} seconds")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"{name} cannot be fetched: {error}") from None
        return bytes(content)


def names_image_file(value: Any) -> bool:
    """Returns whether a value is, or lists, what looks like the name of an image's file."""
    value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, str) and "." + value[-12:].strip().rpartition(".")[2].lower() in SUFFIXES and "." in value


def holds_image(value: Any) -> bool:
    """Returns whether a value is, or lists, an image itself: bytes, a data URL, a PIL image or `datasets`' struct."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("bytes")
    if isinstance(value, str):
        return value.startswith("data:image/")
    return isinstance(value, PIL.Image.Image | Image) or (isinstance(value, bytes) and bool(SIGNATURE.match(value)))
