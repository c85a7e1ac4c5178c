"""What an adapter does to the embedding and the LM head, and how PEFT's files say that. Imports no torch.

A table may have LoRA, trained rows for some tokens, and a whole matrix that another tool's adapter brought along.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lorafit.adapters.peft_config import (
    MOST_EXPORTED_RANK,
    TOKENS_KEY,
    AdapterHeader,
    decoder_name,
    lora_scale,
    stated_scale,
)
from lorafit.adapters.spec import AdapterSpec, TableSite
from lorafit.config.engine import LoraConfig, ModelConfig, NewToken
from lorafit.errors import InputError
from lorafit.models.files import fetched_folder, has_weights, read_config
from lorafit.models.storage import Table
from lorafit.models.tokenizer import load_tokenizer
from lorafit.models.vocabulary import new_token_ids, token_ids

HEAD_NAMES = ("lm_head", "output_layer")
EMBEDDING_NAMES = ("embed_tokens", "word_embeddings")
TABLE_NAMES = (*HEAD_NAMES, *EMBEDDING_NAMES)
# PEFT may hold a whole matrix under several of these, and then uses the first.
WHOLE = ("modules_to_save.weight", "weight", "token_adapter.base_layer.weight", "base_layer.weight")
ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it holds the new rows


class TableKeys(NamedTuple):
    """Where a PEFT adapter holds one table's tensors, by decoder name."""

    a: str | None
    b: str | None
    rows: str | None
    whole: str | None
    tokens: tuple[int, ...]
    folded: int  # how many of the LoRA's last ranks are those tokens' rows, as lorafit exports them

    @classmethod
    def of(cls, header: AdapterHeader, table: Table, tables: Sequence[Table]) -> "TableKeys":
        def key(of: Table, *endings: str) -> str | None:
            names = (f"{decoder_name(of.module)}.{ending}" for ending in endings)
            return next((name for name in names if name in header.shapes), None)

        other = next(each for each in tables if each.is_head != table.is_head)
        whole, rows, tokens = key(table, *WHOLE), key(table, ROWS), _stated_tokens(header.config, table)
        if table.is_tied and not (whole or _is_named(header.config.get("modules_to_save"), other)):
            whole = key(other, *WHOLE)  # it was loaded into the one parameter that both use
        if table.is_tied and table.is_head and tokens in ((), theirs := _stated_tokens(header.config, other)):
            rows, tokens = key(other, ROWS), theirs
        folded = json.loads(header.metadata.get(TOKENS_KEY, "{}")).get(decoder_name(table.module), [])
        a, b = ("lora_A.weight", "lora_B.weight") if table.is_head else ("lora_embedding_B", "lora_embedding_A")
        return cls(key(table, a), key(table, b), rows, whole, tuple(folded or tokens), len(folded))


def is_table_key(name: str, tables: Sequence[Table]) -> bool:
    """Whether this is one of the tensors that `TableKeys` covers, or a copy of one."""
    endings = (*WHOLE, ROWS, "original_module.weight", "lora_A.weight", "lora_B.weight", "lora_embedding_A")
    return any(name == f"{decoder_name(t.module)}.{end}" for t in tables for end in (*endings, "lora_embedding_B"))


def named_tables(patterns: Sequence[str], tables: Sequence[Table]) -> dict[str, Table]:
    """Find the patterns that name a table. No wildcard does, so `all-linear` and `*` leave both frozen."""
    named: dict[str, Table] = {}
    for table in tables:
        names = (*(HEAD_NAMES if table.is_head else EMBEDDING_NAMES), table.module, table.leaf)
        named |= {pattern: table for pattern in patterns if pattern in names}
    return named


def new_table_sites(lora: LoraConfig, tables: Sequence[Table], model: ModelConfig | None) -> tuple[TableSite, ...]:
    targets, excluded = (set(named_tables(patterns, tables).values()) for patterns in lora.patterns.values())
    adapted, scale = targets - excluded, lora_scale(lora.alpha, lora.rank, lora.rslora)
    sites = [TableSite(table, lora.rank, scale) if table in adapted else TableSite(table) for table in tables]
    return _checked(_with_tokens(sites, lora, model, known=set()), lora.dora)


def continued_table_sites(
    header: AdapterHeader, lora: LoraConfig, tables: Sequence[Table], model: ModelConfig | None
) -> tuple[TableSite, ...]:
    """The adapter's own sites, with any more tokens that the recipe trains."""
    sites, known = [], set[int]()
    for table in tables:
        keys = TableKeys.of(header, table, tables)
        if problem := next(_misfits(header, keys, table), None):
            raise InputError(f"lora.from_adapter: {header.folder} cannot be continued: {problem}.")
        rank = header.shapes[keys.a][0 if table.is_head else 1] if keys.a else 0
        scale = stated_scale(header.config, table.module, rank) if rank > keys.folded else 1.0
        is_saved = keys.whole is not None and not _is_the_bases(header, keys.whole, table, tables, model)
        sites.append(TableSite(table, rank - keys.folded, scale, keys.tokens, is_saved=is_saved))
        known |= {*keys.tokens, *range(table.stored_rows, _rows_of(header, keys, table))}
    if model and model.new_tokens and any(site.is_changed for site in sites):
        known |= set(token_ids(model, [token.content for token in _added_tokens(header.folder, model)]))
    extended = _with_tokens(sites, lora, model, known)
    if any(site.is_saved for site in sites) and [each.tokens for each in extended] != [each.tokens for each in sites]:
        raise InputError(
            f"lora.from_adapter: {header.folder} has a whole embedding or LM head of its own, on which no more tokens "
            "can be trained. Remove lora.train_tokens and model.new_tokens; or merge it with `lorafit export-adapter "
            "--merge`, and train on the result."
        )
    return _checked(extended, bool(header.config.get("use_dora")))


def table_overrides(spec: AdapterSpec, config_json: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of config.json that differ in the model which this adapter is merged into."""
    untied: dict[str, Any] = {"tie_word_embeddings": False} if spec.unties else {}
    table = spec.table_shapes[0] if spec.tables else None
    fields = untied | ({"vocab_size": table.rows} if table and table.is_grown else {})
    if not (fields and config_json.get("text_config")):
        return fields
    return {key: value for key, value in fields.items() if key in (*untied, *config_json)} | {"text_config": fields}


def changes_tables(adapter: Path) -> bool:
    """Whether the adapter in this folder holds any tensor outside the layers."""
    return any(_is_outside_layers(name) for name in AdapterHeader.read(adapter).shapes)


def with_tokens_of(adapter: str | None, model: ModelConfig) -> ModelConfig:
    """Put the tokens that this adapter added before `model`'s own, and give `model` as many rows as it has."""
    if not adapter or not changes_tables(folder := Path(adapter)):
        return model
    header, added = AdapterHeader.read(folder), _added_tokens(folder, model)
    contents = {token.content for token in added}
    tokens = [token.shortest() for token in added] + [
        t for t in model.new_tokens if NewToken.of(t).content not in contents
    ]
    stated = header.config.get("trainable_token_indices") or []
    ids = [token for each in (stated.values() if isinstance(stated, dict) else [stated]) for token in each]
    config = read_config(model.path, model.revision)
    config = config.get("text_config") or config
    sizes = {size for name, shape in header.shapes.items() if _is_outside_layers(name) for size in shape}
    rows = max(model.vocab_size or 0, max(ids, default=0) + 1, *(sizes - {config.get("hidden_size")}))
    is_grown = rows > config.get("vocab_size", rows)
    return model.model_copy(update={"new_tokens": tokens, "vocab_size": rows if is_grown else model.vocab_size})


def require_tokenizer_of(adapter: str, model: ModelConfig) -> None:
    """A run reads its rows with `model`'s tokenizer, so the adapter's may differ from it only by added tokens."""
    own = changes_tables(Path(adapter)) and load_tokenizer(_in_folder(Path(adapter), model))
    if own and (ours := load_tokenizer(model)) and (lost := own.get_vocab().items() - ours.get_vocab().items()):
        token, number = min(lost, key=lambda item: item[1])
        raise InputError(
            f"lora.from_adapter: {adapter} has a tokenizer of its own, in which {number} is {token!r}. Merge it with "
            "`lorafit export-adapter --merge`, and train on the result."
        )


def _added_tokens(adapter: Path, model: ModelConfig) -> list[NewToken]:
    own, published = load_tokenizer(_in_folder(adapter, model)), load_tokenizer(model.without_new_tokens())
    added = sorted(own.added_tokens_decoder.items()) if own and published else []
    return [
        NewToken(**{key: getattr(token, key) for key in NewToken.model_fields})
        for number, token in added
        if number >= len(published or ())
    ]


def _in_folder(adapter: Path, model: ModelConfig) -> ModelConfig:
    return model.without_new_tokens().model_copy(update={"path": str(adapter), "revision": None})


def _is_outside_layers(name: str) -> bool:
    return not any(part.isdigit() for part in name.split("."))


def _with_tokens(
    sites: list[TableSite], lora: LoraConfig, model: ModelConfig | None, known: set[int]
) -> list[TableSite]:
    """Add the tokens whose rows the recipe trains. An adapter that is continued has learnt the `known` ones."""
    if not (sites and model):
        return sites
    table = sites[0].table
    new = tuple(token for token in new_token_ids(model, table.stored_rows) if token not in known)
    listed = token_ids(model, [NewToken.of(token).content for token in model.new_tokens])
    named = token_ids(model, [] if lora.train_tokens == "untrained" else lora.train_tokens)
    wanted = sorted({*new, *named, *({*listed} - known)})
    if wanted and wanted[-1] >= table.rows:
        raise InputError(
            f"{'lora.train_tokens' if wanted[-1] in named else 'model.new_tokens'}: the model has rows for the tokens "
            f"0 to {table.rows - 1}, and {wanted[-1]} is not among them. model.new_tokens adds a token with its rows."
        )
    return [replace(site, tokens=tuple(dict.fromkeys([*site.tokens, *wanted])), new_tokens=new) for site in sites]


def _checked(sites: list[TableSite], dora: bool) -> tuple[TableSite, ...]:
    """Return both sites, or none if the adapter has nothing to do with the tables."""
    if not any(site.is_changed or site.table.is_grown for site in sites):
        return ()
    embedding, head = sites
    if adapted := next((site.table.leaf for site in sites if site.rank), None):
        if dora:
            raise InputError(f"lora.dora: {adapted} cannot take DoRA. Remove it from lora.target_modules.")
        if (count := max(len(site.tokens) for site in sites)) > MOST_EXPORTED_RANK:
            raise InputError(
                f"lora.target_modules: beside LoRA on {adapted}, at most {MOST_EXPORTED_RANK} tokens' rows can be "
                f"trained, and there are {count}. Remove {adapted}."
            )
    is_shared = head.table.is_tied and head.tokens == embedding.tokens
    return embedding, replace(head, rows_owner=embedding.table.module if is_shared else None)


def _is_named(names: Any, table: Table) -> bool:
    return any(f".{table.module}".endswith(f".{decoder_name(name)}") for name in names or ())


def _stated_tokens(config: Mapping[str, Any], table: Table) -> tuple[int, ...]:
    stated = config.get("trainable_token_indices") or {}
    if not isinstance(stated, dict):
        return () if table.is_head else tuple(stated)
    return next((tuple(ids) for name, ids in stated.items() if _is_named([name], table)), ())


def _rows_of(header: AdapterHeader, keys: TableKeys, table: Table) -> int:
    """How many rows the table had when the adapter was saved, if its file tells."""
    by_token = header.shapes[keys.b][0 if table.is_head else 1] if keys.b else 0
    return max(by_token, header.shapes[keys.whole][0] if keys.whole else 0, max(keys.tokens, default=-1) + 1)


def _misfits(header: AdapterHeader, keys: TableKeys, table: Table) -> Iterator[str]:
    """A table with fewer rows than the model's fits, as users cut spare rows off when they add tokens."""
    shapes = {key: header.shapes[key] for key in (keys.a, keys.b, keys.rows, keys.whole) if key}
    if wrong := next((key for key, shape in shapes.items() if len(shape) != 2), None):
        yield f"its {wrong} is not a matrix"
    if bool(keys.a) != bool(keys.b):
        yield f"it has only one of the two factors of {table.module}"
    if keys.a and keys.b:
        (rank, hidden), (_, its_rank) = (shapes[key][:: 1 if table.is_head else -1] for key in (keys.a, keys.b))
        if (hidden, its_rank) != (table.hidden, rank):
            yield f"its factors of {table.module} are {shapes[keys.a]} and {shapes[keys.b]}, which do not fit"
    if keys.tokens and not keys.folded and shapes.get(keys.rows or "") != (len(keys.tokens), table.hidden):
        yield f"it lacks {len(keys.tokens)} rows of {table.hidden} for the trainable_token_indices of {table.module}"
    if keys.whole and shapes[keys.whole][1] != table.hidden:
        yield f"its {keys.whole} is {shapes[keys.whole]}, and this model's rows have {table.hidden} values"
    if (rows := _rows_of(header, keys, table)) > table.rows:
        yield f"it has {rows} tokens, and the model has {table.rows}. Set model.vocab_size={rows}"


def _is_the_bases(
    header: AdapterHeader, key: str, table: Table, tables: Sequence[Table], model: ModelConfig | None
) -> bool:
    """PEFT saves the base's whole matrix beside any LoRA on it. Such a copy is left out, once the base is at hand."""
    if model is None or not has_weights(base := fetched_folder(model.path, model.revision)):
        return False
    from lorafit.adapters.peft_tables import is_stored_table  # imports torch

    return is_stored_table(header, key, base, table, tables)
