"""Where a conversation's images stand.

A message's content stays one string. Its `images` are in order, and MARK in the content says where each one stands.
If the marks are not as many as the images, the images come first.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lorafit.data.columns import Columns
from lorafit.data.images import UnfitModel
from lorafit.data.row import BadRow
from lorafit.models.image import Image

type Message = dict[str, Any]

MARK = "\U0010fffd"  # the last character for private use, which no text has a use for
TAG = "<image>"  # LLaVA's, LLaMA-Factory's, ms-swift's and verl's
# The line break beside a tag is LLaVA's way to set it apart. A served prompt has an image part, and none.
TAGS = re.compile(rf"\n{TAG}\s*\Z|{TAG}\n?")


def images_of(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.get("images", ())]


def marked(message: Message) -> str:
    """Returns the content with a mark for each image."""
    content, count = message["content"], len(message.get("images", ()))
    return content if content.count(MARK) == count else MARK * count + content.replace(MARK, "")


def text_of(message: Message) -> str:
    """Returns the content without marks."""
    return message["content"].replace(MARK, "") if "images" in message else message["content"]


def as_parts(message: Message, part: Callable[[Image], dict[str, Any]] = lambda _: {"type": "image"}) -> Message:
    """Returns a message that has images in OpenAI's form, whose content is a list of parts. Others stay as they are."""
    if "images" not in message:
        return message
    first, *texts = marked(message).split(MARK)
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for image, text in zip(message["images"], texts, strict=True):
        parts += [part(image), {"type": "text", "text": text}]
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": [each for each in parts if each.get("text") != ""]}


def with_images(row: Columns, messages: Sequence[Message]) -> list[Message]:
    """Puts the row's column of images in their places, and reads every image. Raises BadRow if the counts differ."""
    messages, column = list(messages), row.images()
    if column is None and not images_of(messages):
        return messages
    if row.reader.refusal:
        raise UnfitModel(f"the row has an image, and {row.reader.refusal}")
    if column is not None and not images_of(messages):
        messages = _with_places(messages, len(column))
    waiting, places = iter(column or ()), sum(source is None for source in images_of(messages))
    # Some data sets have each image both in its part and in the column.
    if places != len(column or ()) and (places or len(column or ()) != len(images_of(messages))):
        raise BadRow(
            f"the messages have places for {places} images, but the row has {len(column or ())}; "
            f"each needs one {TAG}, or one part of type image"
        )
    return [
        message | {"images": [row.reader.read(next(waiting) if each is None else each) for each in message["images"]]}
        if "images" in message
        else message
        for message in messages
    ]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """Each tag is a place for an image. With no tag, the images come before the user's first words."""
    placed = []
    for message in messages:
        content, tags = TAGS.subn(MARK, message["content"].replace(MARK, ""))
        is_place = tags and message["role"] != "assistant"
        placed.append(message | {"content": content, "images": [None] * tags} if is_place else message)
    if not count or images_of(placed):
        return placed
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise BadRow("the row has images, and no message of the user's to show them in")
    placed[first] = messages[first] | {"images": [None] * count}
    return placed
