"""Importing and calling the user's code, inside a worker."""

import asyncio
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

OUR_FOLDER = Path(__file__).parents[3]


def load(name: str) -> Any:
    """What `file.py:name` names."""
    file, _, attribute = name.rpartition(":")
    return getattr(_module(Path(file)), attribute)


@cache
def event_loop() -> asyncio.Runner:
    """One loop for all calls, since a client that is kept between calls is tied to it."""
    return asyncio.Runner()


def explain(error: Exception) -> str:
    """The error, and the line of the user's own code that led to it."""
    others = (OUR_FOLDER, Path(asyncio.__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename[0] != "<" and not any(map(Path(frame.filename).is_relative_to, others))
    ]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return encodable(f"{type(error).__name__}: {str(error)[:500]}{place}")


def encodable(text: str) -> str:
    """The text with `?` for each lone surrogate, which neither a tokenizer nor a UTF-8 file takes."""
    return text.encode(errors="replace").decode()


@cache
def _module(file: Path) -> ModuleType:
    sys.path.append(str(file.parent))  # it may import its neighbours, but a `math.py` there hides nothing
    spec = importlib.util.spec_from_file_location(f"reward_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
