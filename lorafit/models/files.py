"""Where a model's files are: in a folder, or fetched from the hub. Imports no torch."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lorafit.config.paths import HUB_ID
from lorafit.errors import InputError

NO_CONTEXT_LIMIT = 2**30  # for a model with no positions, such as Mamba
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
# If the repository has one of these, a cached copy cannot do without it. transformers fetches them all.
NEEDED_FILES = ["config.json", "generation_config.json", WEIGHT_INDEX, "tokenizer_config.json", "chat_template.jinja"]
TOKENIZER_FILES = ["tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "tekken.json", "*tokens*.json"]
SMALL_FILES = [*NEEDED_FILES, *TOKENIZER_FILES, "*.jinja", "*processor_config.json", "*.py"]


def read_config(path: str, revision: str | None = None) -> dict[str, Any]:
    """The model's config.json. Nothing else is downloaded."""
    return read_json(fetched_folder(path, revision) / "config.json")


def fetched_folder(path: str, revision: str | None = None) -> Path:
    """The folder with the model's config.json, and whatever else of the model has been downloaded."""
    if _is_folder(path):
        if not Path(path, "config.json").is_file():
            adapter = any(Path(path, inner, "adapter_config.json").exists() for inner in (".", "adapter"))
            hint = " It holds an adapter: name it in lora.from_adapter, and its base model or nothing here." * adapter
            raise InputError(f"model.path: {path} has no config.json.{hint}")
        return Path(path)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _hub_errors(path, revision):
        cached = try_to_load_from_cache(path, "config.json", revision=revision)  # spares a request
        name = cached if isinstance(cached, str) else hf_hub_download(path, "config.json", revision=revision)
    return Path(name).parent


def pinned_revision(path: str, revision: str | None = None) -> str | None:
    """The commit that a hub model's files come from; None for a folder. The hub's cache names its folders by commit."""
    return None if _is_folder(path) else fetched_folder(path, revision).name


def settings_folder(path: str, revision: str | None = None) -> Path:
    """A local folder with the model's config and tokenizer. No weights are downloaded."""
    if _is_folder(path):
        return Path(path)
    with _hub_errors(path, revision):
        return _small_files(path, revision)


def context_length(config_json: dict[str, Any]) -> int:
    """The most tokens that the model takes in one sequence."""
    config = config_json.get("text_config") or config_json
    positions = config.get("max_position_embeddings") or config.get("n_positions") or NO_CONTEXT_LIMIT
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return positions
    # Users turn YaRN on by adding this section, and leave max_position_embeddings as it was.
    return max(positions, int(rope.get("original_max_position_embeddings", positions) * (rope.get("factor") or 1)))


def model_folder(path: str, revision: str | None = None) -> Path:
    """A local folder with the model's config, tokenizer and weights."""
    folder = Path(path) if _is_folder(path) else _download(path, revision)
    if not weight_files(folder):
        raise InputError(
            f"model.path: {path} has no {WEIGHTS} or {WEIGHT_INDEX}. Only safetensors are read: convert "
            "pytorch_model.bin files by loading the model in transformers and calling save_pretrained."
        )
    if missing := [file.name for file in weight_files(folder) if not file.is_file()]:
        raise InputError(f"model.path: {path} lacks {', '.join(missing)}, which its {WEIGHT_INDEX} lists.")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load; a repository may hold a second copy in another layout."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / WEIGHT_INDEX).is_file():
        return [folder / name for name in sorted(set(read_json(folder / WEIGHT_INDEX)["weight_map"].values()))]
    return []


def has_weights(folder: Path) -> bool:
    return bool(files := weight_files(folder)) and all(file.is_file() for file in files)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold a JSON object.")
    return content


def without_library_bars() -> AbstractContextManager[object]:
    """The hub draws a bar for every small file that it fetches."""
    from huggingface_hub.utils import disable_progress_bars

    return disable_progress_bars()


def _is_folder(path: str) -> bool:
    if Path(path).is_file():
        raise InputError(f"model.path: {path} is a file. Name the folder that holds config.json.")
    if not Path(path).is_dir() and not HUB_ID.fullmatch(path):
        raise InputError(f"model.path: there is no folder {path}.")
    return Path(path).is_dir()


def _download(repo: str, revision: str | None) -> Path:
    from lorafit.models.download import download_weights

    with _hub_errors(repo, revision):
        folder = _small_files(repo, revision)
        if missing := [file.name for file in weight_files(folder) or [folder / WEIGHTS] if not file.is_file()]:
            download_weights(repo, folder.name, missing)  # the folder is named by its commit
    return folder


def _small_files(repo: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    fetch = partial(snapshot_download, repo, revision=revision, ignore_patterns="*/*")
    try:
        return Path(fetch(allow_patterns=SMALL_FILES))
    except errors.LocalEntryNotFoundError as offline:
        try:  # whoever filled the cache fetched only the files that it loads
            return Path(fetch(allow_patterns=NEEDED_FILES, local_files_only=True))
        except errors.LocalEntryNotFoundError:
            raise offline from None


@contextmanager
def _hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        with without_library_bars():
            yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"model.path: {repo} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"model.revision: {repo} has no revision {revision}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"model.path: {repo} is neither a folder nor a model on the hub. If it is private, run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"model.path: {repo} is not a folder and not in the hub cache, and the hub did not supply it: {error}"
        ) from error
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise InputError(f"model.path: {repo} is not a folder, and the hub answered: {error}") from error
