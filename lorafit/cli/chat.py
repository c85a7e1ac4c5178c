"""`lorafit chat`."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import webencodings

from lorafit.cli.arguments import Best
from lorafit.cli.console import console, printable, show_as_written, show_error, show_log_records, show_warning, stderr
from lorafit.data.row import MAX_CHARACTERS
from lorafit.errors import InputError
from lorafit.models.image import Image

if TYPE_CHECKING:
    from lorafit.api.chat import Chat
    from lorafit.runs.trained import Trained

TOO_LONG = f"The prompt has more than {MAX_CHARACTERS:,} characters."
KEYS = "/clear starts again, Ctrl-C stops an answer, Ctrl-D leaves."
IMAGE_KEY = "/image FILE shows a picture with the next message,"
RAW = "Continue the text, with no chat template. [default: after training on plain text, if the model has no template]"


def chat(
    source: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint or an adapter's folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[model.KEY=VALUE]...")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this and stop, as with a pipe.")] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Show this with the first message.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the base model's answer too.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="At 0, each token is the likeliest.")] = 0.0,
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in an answer.")] = 1024,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="Makes sampled answers repeatable.")] = None,
    raw: Annotated[bool | None, typer.Option("--raw/--template", help=RAW)] = None,
    best: Best = False,
) -> None:
    """Talk to an adapter."""
    show_log_records(stderr)
    if not math.isfinite(temperature):
        raise InputError(f"--temperature: give a number from 0, not {temperature}")
    if seed is not None and not temperature:
        show_warning("--seed has no effect without --temperature.")
    if not source.is_dir():
        served = " tinker://RUN/... is the folder RUN/... under the server's --output." * (source.parts[0] == "tinker:")
        raise InputError(f"There is no folder {source}. Name a run, a checkpoint or an adapter's folder.{served}")
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped()
    if prompt is not None and not prompt.strip() and not image:
        raise InputError("The prompt is empty. Give it in --prompt or through a pipe, or run this in a terminal.")
    for text in filter(None, (prompt, system)):
        _require_text(text)
    images = [Image.of(file, f"--image: {file}") for file in image or ()]
    if stderr.is_terminal:
        stderr.print(printable(f"Loading {source}."), style="dim")

    from lorafit.api.chat import Chat, ChatModel, Settings
    from lorafit.runs.trained import if_base_is_wrong, open_trained

    with if_base_is_wrong("If it has moved, add model.path=FOLDER."):
        trained = open_trained(source, overrides or (), best)
        if raw is None:
            raw = trained.prompting.continues_text
        if raw and system is not None:
            raise InputError("--system: text is continued here with no template, so it has no place. Add --template.")
        if images and (refusal := _image_refusal(trained, raw)):
            raise InputError(f"--image: {refusal}.")
        speaker, settings = ChatModel(trained, switches=compare), Settings(system, raw, temperature, max_tokens, seed)
    chats = [Chat(speaker, settings, adapted) for adapted in ([False, True] if compare else [True])]
    if prompt is not None:
        _answer(chats, prompt, images)
    else:
        speaker.decoder(adapted=not compare)  # attach it now, so that Ctrl-C cannot leave half an adapter
        if raw:
            stderr.print("It continues each text that you type. --template makes it a conversation.", style="dim")
        elif trained.prompting.has_plain_template:
            stderr.print("The model has no chat template, so it gets lorafit's. --raw continues text.", style="dim")
        refusal = _image_refusal(trained, raw)
        stderr.print(KEYS if refusal else f"{IMAGE_KEY} {KEYS}", style="dim")
        _converse(chats, images, refusal)


def _image_refusal(trained: "Trained", raw: bool) -> str | None:
    return trained.renderer.image_refusal or ("text is continued here, with no place for an image" if raw else None)


def _converse(chats: list["Chat"], images: list[Image], image_refusal: str | None) -> None:
    """`images` wait for the next message."""
    with suppress(ImportError):  # some builds of Python lack it; `input` then has no history or arrow keys
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    while (message := _next_message()) is not None:
        if message.strip() == "/clear":
            for each in chats:
                each.turns = []
            images = []
            stderr.print("A new conversation.", style="dim")
        elif message.split()[0] == "/image":
            images = [*images, *_typed_image(message.strip().removeprefix("/image").strip(" '\""), image_refusal)]
        else:
            _take_turn(chats, message, images)
            images = []
        console.print()


def _typed_image(file: str, refusal: str | None) -> list[Image]:
    try:
        if refusal or not file:
            raise InputError(f"/image: {refusal or 'name a file after it'}.")
        image = Image.of(Path(file), f"/image: {file}")
    except InputError as error:
        show_error(str(error))
        return []
    stderr.print(f"The next message shows it ({image.width}x{image.height}).", style="dim")
    return [image]


def _take_turn(chats: list["Chat"], message: str, images: Sequence[Image] = ()) -> None:
    """A message joins every conversation or none, so that those of --compare have the same questions."""
    before = [each.turns for each in chats]
    try:
        _answer(chats, _require_text(message), images)
        return
    except KeyboardInterrupt:
        stderr.print("\nStopped. The conversation goes on without that message.", style="dim")
    except InputError as error:
        show_error(str(error))
    for each, turns in zip(chats, before, strict=True):
        each.turns = turns


def _next_message() -> str | None:
    """Return None when the user leaves. A backslash at the end of a line continues the message on the next."""
    while True:
        try:
            message = input(">>> ")
            while message.endswith("\\"):
                message = f"{message[:-1]}\n{input('... ')}"
        except EOFError:
            stderr.print()
            return None
        except KeyboardInterrupt:
            stderr.print("\nCtrl-D leaves.", style="dim")
            continue
        if message.strip():
            return None if message.strip() == "/exit" else message


def _answer(chats: list["Chat"], message: str, images: Sequence[Image]) -> None:
    for each in chats:
        if len(chats) > 1:
            console.print("\nAdapter:" if each.adapted else "Base:", style="bold")
        for piece in each.answer(message, images):
            show_as_written(piece)
        console.print()
        if each.cut_at is not None:
            cause = "the model's context is full" if each.cut_at < each.settings.max_tokens else "see --max-tokens"
            stderr.print(f"(cut at {each.cut_at:,} tokens: {cause})", style="dim")


def _piped() -> str:
    if len(piped := sys.stdin.buffer.read(4 * MAX_CHARACTERS + 1)) > 4 * MAX_CHARACTERS:
        raise InputError(TOO_LONG)
    try:
        text, _ = webencodings.decode(piped, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise InputError(f"The piped prompt is not {error.encoding.upper()} text; save it as UTF-8.") from None
    return text.replace("\r\n", "\n").rstrip("\n")


def _require_text(text: str) -> str:
    """Python hands on the bytes of an argument that are not UTF-8, and a tokenizer refuses them."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"This is not UTF-8 text: {text}") from None
    return text
