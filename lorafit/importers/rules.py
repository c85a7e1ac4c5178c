"""Settings that do not carry over one for one. Each rule rewrites its part of the recipe."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

from lorafit.config.yaml_text import dotted_items, nested

SOURCE_PARTS = ("split", "config", "weight")
# NeMo-RL's built-in data sets that are hub data sets as they are. Its code rewrites the others.
BUILT_IN = {
    "gsm8k": {"path": "openai/gsm8k", "config": "main"},
    "tulu3_sft_mixture": {"path": "allenai/tulu-3-sft-mixture"},
}
LOADERS = ("responsedataset", "openai_format")  # its names for "the rows at data_path"
NO_STEP_LIMIT = 1_000_000  # NeMo-RL's way to say that epochs decide
REWARD_ARGS = "grpo.reward:args."
TORCH_SCHEDULES = {"ConstantLR": "constant", "LinearLR": "linear", "CosineAnnealingLR": "cosine"}


@dataclass
class PartialRecipe:
    values: dict[str, Any] = field(default_factory=dict)  # by our keys
    origins: dict[str, list[str]] = field(default_factory=dict)  # their keys; none for one of their defaults
    left_out: dict[str, str] = field(default_factory=dict)  # their keys, and why
    notes: list[str] = field(default_factory=list)

    def stated(self, key: str) -> bool:
        return key in self.origins

    def take(self, key: str, default: Any = None) -> Any:
        return self.values.pop(key, default)

    def number(self, key: str) -> Any:
        """Takes a positive number, or None: the other tools write -1, 0 or null for a setting that is off."""
        value = self.take(key)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
            self.drop(key, "it is not a number")
            return None
        return value if value and value > 0 else None

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            self.values[key] = value

    def drop(self, key: str, reason: str) -> None:
        """Drops the key, every key under it, and every key that only serves to work it out."""
        for name in [*self.values, *self.origins]:
            if name == key or name.startswith((f"{key}.", f"{key}:")):
                self.values.pop(name, None)
                self.left_out |= dict.fromkeys(self.origins.pop(name, []), reason)


def sources(recipe: PartialRecipe) -> None:
    """Their paths, splits and weights are parallel lists; ours are one list of sources."""
    mixes_equally = recipe.take("data.train:equal_weights")
    for key in ("data.train", "data.eval"):
        _built_in(recipe, key)
        paths = _listed(recipe.values.get(key))
        if not paths:
            recipe.drop(key, f"it is part of {key}, whose path is still to set")
            continue
        parts = {part: _listed(recipe.take(f"{key}:{part}")) for part in SOURCE_PARTS}
        if len(paths) == 1:
            parts["weight"] = []
        elif key == "data.train" and mixes_equally and not parts["weight"]:
            parts["weight"] = [1] * len(paths)
        for part, values in parts.items():
            if values and len(values) != len(paths):
                parts[part] = []
                recipe.drop(f"{key}:{part}", f"it has {len(values)} entries for {len(paths)} data sets")
        rows = zip_longest(paths, *parts.values())
        entries = [_source(recipe, key, dict(zip(("path", *parts), row, strict=True))) for row in rows]
        recipe.values[key] = entries[0] if len(entries) == 1 else entries
    if not recipe.values.get("data.eval_fraction"):
        recipe.take("data.eval_fraction")
    elif "data.eval" in recipe.values:
        recipe.drop("data.eval_fraction", "data.eval names the held-out rows")
    if not recipe.values.keys() & {"data.eval", "data.eval_fraction"}:
        recipe.drop("train.eval_every", "no held-out rows were carried over")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _built_in(recipe: PartialRecipe, key: str) -> None:
    name = recipe.take(f"{key}:name")
    if name is None or str(name).lower() in LOADERS:
        return
    if source := BUILT_IN.get(str(name).lower()):
        recipe.values[key] = source["path"]
        recipe.put(f"{key}:config", recipe.take(f"{key}:config") or source.get("config"))
    else:
        recipe.drop(f"{key}:name", f"NeMo-RL's own code prepares {name}; name the rows in {key}")


def _source(recipe: PartialRecipe, key: str, source: dict[str, Any]) -> Any:
    if isinstance(entry := source["path"], dict):  # NeMo-RL's list of data sets
        known = {"data_path": "path", "split": "split", "subset": "config"}
        source = BUILT_IN.get(str(entry.get("dataset_name")).lower(), {})
        source = source | {ours: entry[theirs] for theirs, ours in known.items() if entry.get(theirs)}
        columns = {"input_key": "prompt", "output_key": "completion", "chat_key": "messages"}
        source["columns"] = {ours: entry[theirs] for theirs, ours in columns.items() if entry.get(theirs)}
        if others := entry.keys() - {"dataset_name", *known, *columns}:
            recipe.notes.append(f"Not carried over from an entry of {key}: {', '.join(sorted(map(str, others)))}.")
    is_file = PurePath(str(source.get("path"))).suffix.lower() in (".json", ".jsonl", ".parquet", ".csv", ".txt")
    if is_file and (split := source.pop("split", None)) not in (None, "train"):  # `train` is the whole file.
        recipe.notes.append(f"{key}: a file has no splits, so all of it is read, not only {split}.")
    source = {part: value for part, value in source.items() if value}
    return source["path"] if list(source) == ["path"] else source


def columns(recipe: PartialRecipe) -> None:
    values = recipe.values
    if (is_multiturn := recipe.take("data.columns:multiturn")) is not None:
        for name in ("prompt", "completion") if is_multiturn else ("messages", "tools"):
            recipe.drop(f"data.columns.{name}", f"verl does not read it with data.multiturn.enable={is_multiturn}")
    for name in ("prompt", "completion"):
        inner = _listed(recipe.take(f"data.columns.{name}:inner"))
        if (key := f"data.columns.{name}") in values:
            values[key] = ".".join(map(str, [values[key], *inner]))
    for key in [key for key, column in values.items() if key == f"data.columns.{column}"]:
        del values[key]  # it is found under that name, and mapping it would make every row need it
    if recipe.take("data.train:turns") in (True, "last_assistant_message"):
        recipe.drop("data.train:turns", "lorafit trains every reply of a conversation")


def template(recipe: PartialRecipe) -> None:
    values = recipe.values
    if recipe.take("model.chat_template:source") == "name" and "model.chat_template" in values:
        recipe.drop("model.chat_template", "it names a template inside SkyRL; give model.chat_template as a file")
    text = str(values.get("model.chat_template", "{{"))
    if text.lower() == "default":  # NeMo-RL's word for the model's own
        del values["model.chat_template"]
    elif "{" not in text and not PurePath(text).suffix:
        recipe.drop("model.chat_template", "it is neither a template nor a file; set model.chat_template")
    if str(values.get("model.chat_template_kwargs.enable_thinking")).lower() == "none":
        recipe.take("model.chat_template_kwargs.enable_thinking")


def lora(recipe: PartialRecipe) -> None:
    values = recipe.values
    is_unmentioned = not any(key.startswith("lora.") or key == "rollout.merge_lora" for key in recipe.origins)
    is_off = recipe.take("lora.rank:on") is False or values.get("lora.rank") == 0
    if (is_off or is_unmentioned) and not values.get("lora.from_adapter"):
        recipe.notes.append("The source sets no LoRA rank, so check lora.rank. LoRA wants about 10 times the rate.")
        recipe.drop("lora", "LoRA is off in the source")
        recipe.drop("rollout.merge_lora", "LoRA is off in the source")
        if not recipe.stated("optimizer.lr"):
            recipe.take("optimizer.lr")  # their default is for full fine-tuning
    if values.get("lora.type") == "dora":
        values |= {"lora.type": "fused", "lora.dora": True, "rollout.merge_lora": True}
    if values.get("lora.from_adapter"):
        for name in ("rank", "alpha", "target_modules", "exclude_modules", "init", "type"):
            recipe.drop(f"lora.{name}", "it comes from the adapter")


def recompute(recipe: PartialRecipe) -> None:
    values, is_on = recipe.values, recipe.take("recompute.granularity:on")
    spellings = ("recompute.granularity", "recompute.granularity:override")
    stated_as_null = any(values.get(key, "") is None for key in spellings)
    if values.get("recompute.granularity:override"):  # verl's newer spelling ignores the switch
        is_on = True
    for name in ("granularity", "method", "num_layers", "modules"):
        recipe.put(f"recompute.{name}", recipe.take(f"recompute.{name}:override"))
    if is_on is False or (stated_as_null and not values.get("recompute.granularity")):
        values["recompute.granularity"] = "none"
    elif is_on:
        values.setdefault("recompute.granularity", "full")
    granularity = values.get("recompute.granularity", "auto")
    if not values.get("recompute.offload"):
        recipe.take("recompute.offload")
    elif granularity in ("none", "selective"):
        recipe.drop("recompute.offload", "ours offloads only what full recompute keeps")
    for name, needed in {"method": "full", "num_layers": "full", "modules": "selective"}.items():
        if granularity != needed and values.get(f"recompute.{name}") is not None:
            recipe.drop(f"recompute.{name}", f"it has no effect when the granularity is {granularity}")


def layout(recipe: PartialRecipe) -> None:
    if recipe.values.get("parallel.tensor", 1) == 1:
        recipe.take("parallel.sequence")  # it does nothing on one tensor rank, in any tool


def batches(recipe: PartialRecipe) -> None:
    """They count a rollout as a step; we count each optimizer step."""
    rollout, size = recipe.number("train.batch_size:rollout"), recipe.number("train.batch_size")
    if samples := recipe.number("train.batch_size:samples"):
        group = recipe.number("grpo.group_size")
        recipe.put("grpo.group_size", group)
        size = max(samples // (group or 1), 1)
    size = min(filter(None, (size, rollout)), default=None)
    recipe.put("train.batch_size", size)
    per_rollout = int(rollout // size) if rollout and size else 1
    if per_rollout > 1:
        recipe.put("grpo.steps_per_rollout", per_rollout)
    steps, cap = recipe.number("train.steps"), recipe.number("train.steps:cap")
    if cap and cap < (steps or NO_STEP_LIMIT):
        if not steps:
            recipe.notes.append(
                f"The source stops sooner than train.steps if its {recipe.values.get('train.epochs', 1)} epoch(s) end "
                "first. In that case, set train.epochs in its place."
            )
        steps = cap
    if steps:
        recipe.put("train.steps", steps * per_rollout)
        recipe.drop("train.epochs", "train.steps decides the run's length")
    for key in ("train.eval_every", "checkpoint.every"):
        recipe.put(key, (recipe.number(key) or 0) * per_rollout or None)
    _warmup(recipe, per_rollout)


def _warmup(recipe: PartialRecipe, per_rollout: int) -> None:
    rollouts, share = recipe.number("optimizer.warmup_steps:rollouts"), recipe.number("optimizer.warmup_steps:share")
    if rollouts:
        recipe.put("optimizer.warmup_steps", rollouts * per_rollout)
    elif share and (steps := recipe.values.get("train.steps")):
        recipe.put("optimizer.warmup_steps", int(share * steps))
    elif share:
        recipe.take("optimizer.warmup_steps")
        recipe.notes.append(
            f"The source warms up for {share:.0%} of the run, and lorafit for 3%. To match, set "
            "optimizer.warmup_steps to that share of the steps that --dry-run counts."
        )


def lengths(recipe: PartialRecipe) -> None:
    prompt, reply, total = map(recipe.number, ("data.max_length:prompt", "rollout.max_new_tokens", "data.max_length"))
    prompt = recipe.number("data.max_length:last_prompt") or prompt  # with the episode's earlier turns
    if total and not reply and "grpo.group_size" in recipe.values:
        reply = total  # NeMo-RL's default: whatever the prompt leaves
    if not total and (prompt or reply):
        total = (prompt or 512) + (reply or 512)
    if total and reply and reply >= total:
        reply = total // 2
        recipe.notes.append("rollout.max_new_tokens is half of data.max_length, which must also hold the prompt.")
    recipe.put("data.max_length", total)
    recipe.put("rollout.max_new_tokens", reply)


def placement(recipe: PartialRecipe) -> None:
    engines, gpus, tensor = map(recipe.number, ("rollout.gpus:engines", "rollout.gpus", "rollout.tensor"))
    recipe.put("rollout.tensor", tensor)
    if recipe.values.get("rollout.colocate") is False:
        recipe.put("rollout.gpus", gpus or (engines and engines * (tensor or 1)))
        return
    for key in ("rollout.gpus", "rollout.sync_dir"):
        recipe.drop(key, "it has no effect when the sampler is colocated")


def sync_interval(recipe: PartialRecipe) -> None:
    """verl's fully async trainer has no rollout's size. Its weights go out after so many mini-batches."""
    updates, each = map(recipe.number, ("rollout.overlap:updates", "rollout.overlap:batches"))
    prompts, size = recipe.number("train.steps:prompts"), recipe.number("train.batch_size")
    recipe.put("train.batch_size", size)
    if updates and size:
        recipe.put("train.batch_size:rollout", rollout := size * updates * (each or 1))
        recipe.put("train.steps:cap", prompts and math.ceil(prompts / rollout))


def overlap(recipe: PartialRecipe) -> None:
    """They count a sample's age in rollouts, of one optimizer step or several. We count it in steps."""
    recipe.drop("rollout.overlap:in_flight", "running requests always go on after an update, with a new KV cache")
    if not recipe.take("rollout.overlap:on"):
        recipe.drop("rollout.overlap", "it has no effect unless async training is on")
    elif age := recipe.number("rollout.overlap"):
        recipe.put("rollout.overlap", math.ceil((1 + age) * recipe.take("grpo.steps_per_rollout", 1)) - 1)


def corrections(recipe: PartialRecipe) -> None:
    """Converts the KL term, importance sampling and DAPO's two additions. Each has a switch and an amount."""
    amounts = ("grpo.kl_coef", "grpo.tis_cap", "grpo.resample_rounds", "grpo.overlong_tokens")
    kl, cap, batches, overlong = map(recipe.number, amounts)
    if recipe.take("grpo.kl_coef:on", True):
        recipe.put("grpo.kl_coef", kl)
    if older_cap := recipe.number("grpo.tis_cap:with_no_switch"):
        recipe.put("grpo.tis_cap", older_cap)
    elif recipe.take("grpo.tis_cap:on", True):
        recipe.put("grpo.tis_cap", cap)
    else:
        recipe.values["grpo.tis_cap"] = None
    if recipe.take("grpo.resample_rounds:on"):
        recipe.put("grpo.resample_rounds", batches - 1 if batches else 10)  # they count the first round; 0 is no limit
    if recipe.take("grpo.overlong_tokens:on", True):
        recipe.put("grpo.overlong_tokens", overlong)


def loss(recipe: PartialRecipe) -> None:
    values, both = recipe.values, recipe.number("grpo.clip_low:both")
    low, high = recipe.number("grpo.clip_low") or both, recipe.number("grpo.clip_high") or both
    recipe.put("grpo.clip_low", low)
    recipe.put("grpo.clip_high", high)
    average, by_std = values.get("grpo.loss:average"), values.get("grpo.loss:by_std")
    named = next((name for name in ("gspo", "cispo") if values.get(f"grpo.loss:{name}")), values.get("grpo.loss"))
    if named in ("gspo", "cispo"):
        name = named
    elif average == "constant" or (by_std is False and not recipe.stated("grpo.loss:average")):
        name = "dr_grpo"
    elif average != "sequence":
        name = "dapo"  # GRPO averaged over tokens; the rest of DAPO is on only where the source has it
        values |= {"grpo.clip_high": 0.2, "grpo.resample_rounds": 0, "grpo.overlong_tokens": 0} | values
    else:
        name = "grpo"
    cispo = {key: recipe.number(f"{key}:cispo") for key in ("grpo.clip_low", "grpo.clip_high")}
    for key, bound in cispo.items() if name == "cispo" else ():
        recipe.put(key, bound)
    if recipe.take("grpo.loss:baseline"):
        recipe.drop("grpo.loss:baseline", "lorafit's baseline is the mean of the whole group")
    if average not in (None, {"grpo": "sequence", "gspo": "sequence", "dr_grpo": "constant"}.get(name, "token")):
        if not recipe.stated("grpo.loss:average"):
            recipe.notes.append(f"By default the source averages its loss over tokens. {name} has its own way.")
        recipe.drop("grpo.loss:average", f"{name} has its own way to average")
    if by_std not in (None, name != "dr_grpo"):
        recipe.drop("grpo.loss:by_std", "only dr_grpo does not divide by the group's deviation")
    values["grpo.loss"] = name


def bounds(recipe: PartialRecipe) -> None:
    """Keeps the dual clip and the cap on the KL term only where the source's loss has them."""
    values = recipe.values
    if values.get("grpo.loss") == "dual_clip":  # SkyRL's name for the loss that has it
        recipe.put("grpo.dual_clip", recipe.take("grpo.dual_clip:if_named"))
    elif values.get("grpo.loss") in ("gspo", "cispo") or "grpo.dual_clip" not in values:
        recipe.drop("grpo.dual_clip", "the source's loss has no dual clip")
    if not values.get("grpo.kl_coef"):
        recipe.drop("grpo.kl_cap", "there is no KL term")


def reward(recipe: PartialRecipe) -> None:
    """Names verl's own reward function, with its arguments."""
    file, function = recipe.take("grpo.reward:file"), recipe.take("grpo.reward:function")
    if file and function:
        keys = [key for key in recipe.values if key.startswith(REWARD_ARGS)]
        args = nested({key.removeprefix(REWARD_ARGS): recipe.take(key) for key in keys})
        entry = {"name": f"{str(file).removeprefix('file://')}:{function}", "style": "verl"}
        recipe.put("grpo.reward", entry | ({"args": args} if args else {}))
    elif "grpo.reward" not in recipe.values:
        recipe.drop("grpo.reward", "the reward's file or function is still to set")


def turns(recipe: PartialRecipe) -> None:
    """Their tools and environments are classes of their own, so only the limit carries over."""
    replies, observations = recipe.number("grpo.max_turns"), recipe.number("grpo.max_turns:observations")
    limit = min(filter(None, (replies, observations and observations + 1)), default=None)
    switches = [recipe.take("grpo.max_turns:on"), recipe.take("grpo.max_turns:loop")]
    if not any(switches) and (False in switches or not limit):
        recipe.drop("grpo.max_turns", "the source plays one turn")
    elif limit != 1:
        recipe.put("grpo.max_turns", limit)
        recipe.notes.append(
            "The source plays several turns. This recipe plays one until you set grpo.tools or grpo.environment; "
            "docs/migrating.md shows how theirs become ours."
            + ("" if limit else " The source has no limit on turns, and lorafit has: check grpo.max_turns.")
        )


def optimizer(recipe: PartialRecipe) -> None:
    values = recipe.values
    first, second = recipe.number("optimizer.betas:first"), recipe.number("optimizer.betas:second")
    if first or second:
        betas = values.get("optimizer.betas", (0.9, 0.999))
        values["optimizer.betas"] = [first or betas[0], second or betas[1]]
    if "optimizer.clip" in values:
        values["optimizer.clip"] = recipe.number("optimizer.clip")


def torch_schedule(recipe: PartialRecipe) -> None:
    """NeMo-RL chains torch's schedulers: a rising LinearLR is a warm-up, and the last one is the schedule."""
    stated = recipe.take("optimizer.schedule:torch")
    if stated is None and not recipe.stated("optimizer:torch_name"):
        return
    recipe.take("optimizer.warmup_steps:rollouts")  # a config that names its optimizer has only the schedule it states
    for stage in stated if isinstance(stated, list) else [{"name": stated}]:
        if not (isinstance(stage, dict) and stage.get("name")):
            continue
        name, arguments = str(stage["name"]).rpartition(".")[2], dict(dotted_items("", stage))
        if name == "LinearLR" and arguments.get("kwargs.end_factor", 1) == 1:
            recipe.put("optimizer.warmup_steps:rollouts", arguments.get("kwargs.total_iters"))
        elif name in TORCH_SCHEDULES:
            recipe.values["optimizer.schedule"] = TORCH_SCHEDULES[name]
        else:
            recipe.drop("optimizer.schedule:torch", f"lorafit has no {name}")


def bookkeeping(recipe: PartialRecipe) -> None:
    values, named = recipe.values, str(recipe.take("train.loggers"))
    if loggers := [name for name in ("tensorboard", "wandb") if recipe.take(f"train.loggers:{name}") or name in named]:
        values["train.loggers"] = loggers
    recipe.put("data.shuffle", recipe.take("data.shuffle:sampler"))
    for key in ("checkpoint.keep", "train.micro_batch_tokens"):
        recipe.put(key, recipe.number(key))
    for key in ("data.packing", "train.compile"):
        if recipe.take(key) is False:
            recipe.drop(key, f"{key}=false would only be slower here")


SFT_RULES = (
    lora, recompute, layout, optimizer, torch_schedule, batches, lengths, sources, columns, template, bookkeeping,
)  # fmt: skip
GRPO_RULES = (sync_interval, *SFT_RULES, placement, overlap, corrections, bounds, loss, reward, turns)
