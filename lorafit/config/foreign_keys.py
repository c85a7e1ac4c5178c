"""Each tool's keys, and ours for them.

A key of ours with a `:suffix` does not take the value as it is: a rule works it out from all such keys together.
One with `:by_hand` is only named. `.*` stands for every key below, which keeps its name.
"""

from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

type Table = dict[str, str]


@dataclass(frozen=True)
class Tool:
    name: str
    keys: dict[str, Table]  # under `any`, and under the one of our backends with which the tool reads them

    @property
    def all_keys(self) -> Table:
        return {key: ours for table in self.keys.values() for key, ours in table.items()}


def our_key(table: Table, key: str) -> str | None:
    if key in table:
        return table[key]
    for theirs, ours in table.items():
        if theirs.endswith(".*") and f"{key}.".startswith(theirs[:-1]):
            return ours.replace(".*", key[len(theirs) - 2 :])
    return None


def _under(prefixes: str, table: Table) -> Table:
    """Several prefixes are the same settings for RL and for SFT, or in several releases. `.` is the top."""
    return {f"{prefix}.{key}".lstrip("."): ours for prefix in prefixes.split() for key, ours in table.items()}


LAYOUT = {
    "tensor_model_parallel_size": "parallel.tensor",
    "pipeline_model_parallel_size": "parallel.pipeline",
    "context_parallel_size": "parallel.context",
    "expert_model_parallel_size": "parallel.expert",
    "sequence_parallel": "parallel.sequence",
}
RECOMPUTE = {
    "recompute_granularity": "recompute.granularity",
    "recompute_method": "recompute.method",
    "recompute_num_layers": "recompute.num_layers",
    "recompute_modules": "recompute.modules",
}
LORA = {key: f"lora.{key}" for key in ("alpha", "dropout", "target_modules", "exclude_modules")}
ADAMW = {key: f"optimizer.{key}" for key in ("lr", "weight_decay", "betas", "eps")}
VLLM = {
    key: f"rollout.vllm_args.{key}"
    for key in ("gpu_memory_utilization", "enforce_eager", "max_num_seqs", "max_num_batched_tokens")
}
SOURCE = {"data_path": "", "dataset_name": ":name", "split": ":split", "subset": ":config"}
TEMPLATE_VARIABLES = "model.chat_template_kwargs.*"

VERL = Tool(
    "verl",
    {
        "any": {
            "model_engine": "backend",
            "engine": "backend",
            "engine.strategy": "backend",
            "model.strategy": "backend",
            "use_remove_padding": "data.packing",
            **_under("engine . actor_rollout_ref.actor.fsdp_config", {
                "ulysses_sequence_parallel_size": "parallel.context:by_hand",
            }),
            **_under("custom_reward_function reward.custom_reward_function", {
                "path": "grpo.reward:file",
                "name": "grpo.reward:function",
                "reward_kwargs.*": "grpo.reward:args.*",
            }),
            **_under("engine actor_rollout_ref.actor.fsdp_config actor_rollout_ref.actor.megatron", {
                "dtype": "model.dtype",
            }),
            "actor_rollout_ref.hybrid_engine": "rollout.colocate",
            "reward_model.overlong_buffer.enable": "grpo.overlong_tokens:on",
            "reward_model.overlong_buffer.len": "grpo.overlong_tokens",
            **_under("reward.reward_kwargs.overlong_buffer_cfg reward_model.reward_kwargs.overlong_buffer_cfg", {
                "enable": "grpo.overlong_tokens:on",
                "len": "grpo.overlong_tokens",
            }),
            **_under("actor_rollout_ref.model model", {
                "path": "model.path",
                "partial_pretrain": "model.path",
                "enable_gradient_checkpointing": "recompute.granularity:on",
                "enable_activation_offload": "recompute.offload",
                "trust_remote_code": "model.trust_remote_code",
                "custom_chat_template": "model.chat_template",
                "use_remove_padding": "data.packing",
                "lora.merge": "rollout.merge_lora",
            }),
            **_under("actor_rollout_ref.actor", {
                "strategy": "backend",
                "ppo_mini_batch_size": "train.batch_size",
                "clip_ratio": "grpo.clip_low:both",
                "clip_ratio_low": "grpo.clip_low",
                "clip_ratio_high": "grpo.clip_high",
                "clip_ratio_c": "grpo.dual_clip",
                "kl_loss_type": "grpo.kl_coef:estimator",
                "use_kl_loss": "grpo.kl_coef:on",
                "kl_loss_coef": "grpo.kl_coef",
                "loss_agg_mode": "grpo.loss:average",
                "policy_loss.loss_mode": "grpo.loss",
                "tis_imp_ratio_cap": "grpo.tis_cap:with_no_switch",
                "ulysses_sequence_parallel_size": "parallel.context:by_hand",
                "grad_clip": "optimizer.clip",
                "ppo_max_token_len_per_gpu": "train.micro_batch_tokens",
                "use_torch_compile": "train.compile",
            }),
            **_under("actor_rollout_ref.actor.optim optim", {
                "lr": "optimizer.lr",
                "weight_decay": "optimizer.weight_decay",
                "betas": "optimizer.betas",
                "clip_grad": "optimizer.clip",
                "optimizer": "optimizer:name",
                "lr_warmup_steps": "optimizer.warmup_steps:rollouts",
                "lr_warmup_steps_ratio": "optimizer.warmup_steps:share",
                "warmup_steps_ratio": "optimizer.warmup_steps:share",
                "warmup_style": "optimizer.schedule",
                "lr_scheduler": "optimizer.schedule",
                "lr_decay_style": "optimizer.schedule",
                "lr_scheduler_type": "optimizer.schedule",
            }),
            **_under("actor_rollout_ref.rollout", VLLM | {
                "name": "rollout.engine",
                "engine_kwargs.vllm.*": "rollout.vllm_args.*",
                "n": "grpo.group_size",
                "temperature": "rollout.temperature",
                "tensor_model_parallel_size": "rollout.tensor",
            }),
            **_under("actor_rollout_ref.rollout.multi_turn", {
                "enable": "grpo.max_turns:on",
                "max_turns": "grpo.max_turns",
                "max_assistant_turns": "grpo.max_turns",
                "max_user_turns": "grpo.max_turns:observations",
                "format": "grpo.max_turns:format",
                "tool_config_path": "grpo.tools:by_hand",
                "function_tool_path": "grpo.tools:by_hand",
                "interaction_config_path": "grpo.environment:by_hand",
            }),
            **_under("actor_rollout_ref.rollout.agent", {
                "default_agent_loop": "grpo.max_turns:loop",
                "agent_loop_config_path": "grpo.environment:by_hand",
            }),
            **_under("async_training", {
                "staleness_threshold": "rollout.overlap",
                "trigger_parameter_sync_step": "rollout.overlap:updates",
                "require_batches": "rollout.overlap:batches",
                "partial_rollout": "rollout.overlap:in_flight",
            }),
            "rollout.total_rollout_steps": "train.steps:prompts",
            **_under("actor_rollout_ref.rollout rollout", {"n_gpus_per_node": "rollout.gpus"}),
            **_under("algorithm", {
                "adv_estimator": "grpo.loss:advantage",
                "norm_adv_by_std_in_grpo": "grpo.loss:by_std",
                "filter_groups.enable": "grpo.resample_rounds:on",
                "filter_groups.max_num_gen_batches": "grpo.resample_rounds",
                "rollout_correction.rollout_is": "grpo.tis_cap:on",
                "rollout_correction.rollout_is_threshold": "grpo.tis_cap",
            }),
            **_under("data", {
                "train_files": "data.train",
                "val_files": "data.eval",
                "shuffle": "data.shuffle",
                "train_batch_size": "train.batch_size:rollout",
                "max_length": "data.max_length",
                "max_prompt_length": "data.max_length:prompt",
                "max_response_length": "rollout.max_new_tokens",
                "max_token_len_per_gpu": "train.micro_batch_tokens",
                "seed": "train.seed",
                "trust_remote_code": "model.trust_remote_code",
                "chat_template": "model.chat_template",
                "apply_chat_template_kwargs.*": TEMPLATE_VARIABLES,
                "enable_thinking_default": "model.chat_template_kwargs.enable_thinking",
                "prompt_key": "data.columns.prompt",
                "prompt_dict_keys": "data.columns.prompt:inner",
                "response_key": "data.columns.completion",
                "response_dict_keys": "data.columns.completion:inner",
                "multiturn.enable": "data.columns:multiturn",
            }),
            **_under("data data.multiturn", {
                "messages_key": "data.columns.messages",
                "tools_key": "data.columns.tools",
            }),
            **_under("trainer", {
                "total_epochs": "train.epochs",
                "total_training_steps": "train.steps:cap",
                "default_local_dir": "output_dir",
                "max_ckpt_to_keep": "checkpoint.keep",
                "max_actor_ckpt_to_keep": "checkpoint.keep",
                "logger": "train.loggers",
                "test_freq": "train.eval_every",
                "save_freq": "checkpoint.every",
                "seed": "train.seed",
                "n_gpus_per_node": "--nproc",
                "nnodes": "--nnodes",
            }),
        },
        "megatron": {
            **_under("actor_rollout_ref.actor.megatron engine", LAYOUT),
            **_under(
                "actor_rollout_ref.actor.megatron.override_transformer_config engine.override_transformer_config",
                {key: f"{ours}:override" for key, ours in RECOMPUTE.items()} | {"*": "megatron.overrides:by_hand"},
            ),
            **_under("actor_rollout_ref.model.gradient_checkpointing_kwargs", {
                "activations_checkpoint_granularity": "recompute.granularity",
                "activations_checkpoint_method": "recompute.method",
                "activations_checkpoint_num_layers": "recompute.num_layers",
            }),
            **_under("actor_rollout_ref.model.lora model.lora", LORA | {
                "rank": "lora.rank",
                "type": "lora.type",
                "lora_A_init_method": "lora.init",
                "adapter_path": "lora.from_adapter",
            }),
        },
        "fsdp2": _under("actor_rollout_ref.model model", {
            "lora_rank": "lora.rank",
            "lora_alpha": "lora.alpha",
            "target_modules": "lora.target_modules",
            "exclude_modules": "lora.exclude_modules",
            "lora_adapter_path": "lora.from_adapter",
        }),
    },
)  # fmt: skip

SKYRL = Tool(
    "SkyRL",
    {
        "any": {
            "data.train_data": "data.train",
            "data.val_data": "data.eval",
            "environment.env_class": "grpo.reward",
            **dict.fromkeys(("train_datasets", "dataset_name", "pretokenized_dataset_paths"), "data.train"),
            **dict.fromkeys(("train_dataset_splits", "dataset_split"), "data.train:split"),
            **dict.fromkeys(("eval_datasets", "eval_dataset_name", "eval_pretokenized_dataset_paths"), "data.eval"),
            **dict.fromkeys(("eval_dataset_splits", "eval_dataset_split"), "data.eval:split"),
            **{f"{name}_key": f"data.columns.{name}" for name in ("messages", "tools", "system")},
            "train_dataset_weights": "data.train:weight",
            "train_on_what": "data.train:turns",
            "sampler": "data.shuffle:sampler",
            "num_epochs": "train.epochs",
            "use_sequence_packing": "data.packing",
            **_under("trainer.policy .", {
                "use_torch_compile": "train.compile",
                "sequence_parallel_size": "parallel.context:by_hand",
            }),
            "max_length": "data.max_length",
            "num_steps": "train.steps",
            "batch_size": "train.batch_size",
            "placement.num_gpus_per_node": "--nproc",
            "placement.num_nodes": "--nnodes",
            **_under("trainer .", {
                "strategy": "backend",
                "seed": "train.seed",
                "gradient_checkpointing": "recompute.granularity:on",
                "eval_interval": "train.eval_every",
                "ckpt_interval": "checkpoint.every",
                "ckpt_path": "output_dir",
                "max_ckpts_to_keep": "checkpoint.keep",
                "max_training_steps": "train.steps:cap",
                "max_tokens_per_microbatch": "train.micro_batch_tokens",
                "remove_microbatch_padding": "data.packing",
                "logger": "train.loggers",
            }),
            **_under("trainer", {
                "epochs": "train.epochs",
                "fully_async.enabled": "rollout.overlap:on",
                "fully_async.max_staleness_steps": "rollout.overlap",
                "fully_async.clear_kv_cache_on_weight_sync": "rollout.overlap:in_flight",
                "train_batch_size": "train.batch_size:rollout",
                "policy_mini_batch_size": "train.batch_size",
                "max_prompt_length": "data.max_length:prompt",
                "placement.colocate_all": "rollout.colocate",
                "placement.policy_num_gpus_per_node": "--nproc",
                "placement.policy_num_nodes": "--nnodes",
            }),
            **_under("trainer.policy.model model", {"path": "model.path"}),
            **_under("trainer.policy.model.lora model.lora", LORA | {
                "rank": "lora.rank",
                "init_method": "lora.init",
                "lora_sync_path": "rollout.sync_dir",
            }),
            **_under("trainer.policy.optimizer_config optimizer_config", {
                "lr": "optimizer.lr",
                "weight_decay": "optimizer.weight_decay",
                "adam_betas": "optimizer.betas",
                "max_grad_norm": "optimizer.clip",
                "num_warmup_steps": "optimizer.warmup_steps",
                "scheduler": "optimizer.schedule",
            }),
            **_under("trainer.algorithm", {
                "advantage_estimator": "grpo.loss:advantage",
                "policy_loss_type": "grpo.loss",
                "loss_reduction": "grpo.loss:average",
                "grpo_norm_by_std": "grpo.loss:by_std",
                "eps_clip_low": "grpo.clip_low",
                "eps_clip_high": "grpo.clip_high",
                "clip_ratio_c": "grpo.dual_clip:if_named",
                "kl_estimator_type": "grpo.kl_coef:estimator",
                "cispo.cispo_eps_clip_low": "grpo.clip_low:cispo",
                "cispo.cispo_eps_clip_high": "grpo.clip_high:cispo",
                "use_kl_loss": "grpo.kl_coef:on",
                "kl_loss_coef": "grpo.kl_coef",
                "use_tis": "grpo.tis_cap:on",
                "tis_imp_ratio_cap": "grpo.tis_cap",
                "off_policy_correction.tis_ratio_type": "grpo.tis_cap:on",
                "off_policy_correction.token_tis_ratio_clip_high": "grpo.tis_cap",
                "dynamic_sampling.type": "grpo.resample_rounds:on",
                "dynamic_sampling.max_sample_batches": "grpo.resample_rounds",
                "overlong_buffer_len": "grpo.overlong_tokens",
            }),
            **_under("generator", {
                "n_samples_per_prompt": "grpo.group_size",
                "max_turns": "grpo.max_turns",
                "max_input_length": "data.max_length:last_prompt",
                "chat_template.source": "model.chat_template:source",
                "chat_template.name_or_path": "model.chat_template",
                "chat_template_kwargs.*": TEMPLATE_VARIABLES,
                "apply_overlong_filtering": "grpo.mask_truncated",
                "sampling_params.max_generate_length": "rollout.max_new_tokens",
                "sampling_params.temperature": "rollout.temperature",
                "sampling_params.stop": "rollout.stop",
                "num_inference_engines": "rollout.gpus:engines",
                "inference_engine_tensor_parallel_size": "rollout.tensor",
                "inference_engine.num_engines": "rollout.gpus:engines",
                "inference_engine.tensor_parallel_size": "rollout.tensor",
            }),
            **_under("generator generator.inference_engine", VLLM | {
                "backend": "rollout.engine",
                "engine_init_kwargs.*": "rollout.vllm_args.*",
                "external_server_urls": "rollout.server_url:by_hand",
            }),
        },
        "megatron": _under("trainer.policy.megatron_config megatron_config", LAYOUT | {
            "lora_config.lora_type": "lora.type",
            "lora_config.merge_lora": "rollout.merge_lora",
            **_under("transformer_config_kwargs", RECOMPUTE | {"*": "megatron.overrides:by_hand"}),
        }),
        "fsdp2": {},
    },
)  # fmt: skip

NEMO_RL = Tool(
    "NeMo-RL",
    {
        "any": {
            "data.shuffle": "data.shuffle",
            "data.train": "data.train",
            "data.validation": "data.eval",
            "data.train_data_path": "data.train",
            "data.train_split": "data.train:split",
            "data.val_data_path": "data.eval",
            "data.val_split": "data.eval:split",
            **{
                f"data.{theirs}.{key}": f"data.{ours}{part}"
                for theirs, ours in {"train": "train", "validation": "eval"}.items()
                for key, part in SOURCE.items()
            },
            **_under("data data.default data.train", {
                "dataset_name": "data.train:name",
                "env_name": "grpo.reward",
                "split_validation_size": "data.eval_fraction",
                "input_key": "data.columns.prompt",
                "output_key": "data.columns.completion",
                "chat_key": "data.columns.messages",
                "system_key": "data.columns.system",
                "tool_key": "data.columns.tools",
            }),
            "sft.only_unmask_final": "data.train:turns",
            "logger.wandb_enabled": "train.loggers:wandb",
            "logger.tensorboard_enabled": "train.loggers:tensorboard",
            "checkpointing.checkpoint_dir": "output_dir",
            "checkpointing.keep_top_k": "checkpoint.keep",
            "checkpointing.save_period": "checkpoint.every",
            "cluster.gpus_per_node": "--nproc",
            "cluster.num_nodes": "--nnodes",
            **_under("grpo sft", {
                "max_num_epochs": "train.epochs",
                "max_num_steps": "train.steps:cap",
                "val_period": "train.eval_every",
                "seed": "train.seed",
            }),
            **_under("grpo", {
                "num_prompts_per_step": "train.batch_size:rollout",
                "num_generations_per_prompt": "grpo.group_size",
                "max_rollout_turns": "grpo.max_turns",
                "normalize_rewards": "grpo.loss:by_std",
                "use_leave_one_out_baseline": "grpo.loss:baseline",
                "async_grpo.enabled": "rollout.overlap:on",
                "async_grpo.max_trajectory_age_steps": "rollout.overlap",
                "async_grpo.in_flight_weight_updates": "rollout.overlap:in_flight",
                "async_grpo.recompute_kv_cache_after_weight_updates": "rollout.overlap:in_flight",
                "adv_estimator.normalize_rewards": "grpo.loss:by_std",
                "adv_estimator.name": "grpo.loss:advantage",
                "overlong_filtering": "grpo.mask_truncated",
                "use_dynamic_sampling": "grpo.resample_rounds:on",
                "dynamic_sampling_max_gen_batches": "grpo.resample_rounds",
                "reward_shaping.enabled": "grpo.overlong_tokens:on",
                "reward_shaping.overlong_buffer_length": "grpo.overlong_tokens",
            }),
            **_under("loss_fn", {
                "reference_policy_kl_penalty": "grpo.kl_coef",
                "ratio_clip_min": "grpo.clip_low",
                "ratio_clip_max": "grpo.clip_high",
                "ratio_clip_c": "grpo.dual_clip",
                "reference_policy_kl_type": "grpo.kl_coef:estimator",
                "kl_output_clamp_value": "grpo.kl_cap",
                "use_importance_sampling_correction": "grpo.tis_cap:on",
                "truncated_importance_sampling_ratio": "grpo.tis_cap",
                "sequence_level_importance_ratios": "grpo.loss:gspo",
                "use_cispo": "grpo.loss:cispo",
                "token_level_loss": "grpo.loss:average",
            }),
            **_under("policy", {
                "model_name": "model.path",
                "precision": "model.dtype",
                "tokenizer.chat_template": "model.chat_template",
                "tokenizer.chat_template_kwargs.*": TEMPLATE_VARIABLES,
                "sequence_packing.enabled": "data.packing",
                "sequence_packing.train_mb_tokens": "train.micro_batch_tokens",
                "train_global_batch_size": "train.batch_size:samples",
                "max_total_sequence_length": "data.max_length",
                "max_grad_norm": "optimizer.clip",
                "megatron_cfg.enabled": "backend:megatron",
                "dtensor_cfg.enabled": "backend:fsdp2",
            }),
            **_under("policy.generation", _under("vllm_cfg", VLLM) | {
                "backend": "rollout.engine",
                "max_new_tokens": "rollout.max_new_tokens",
                "temperature": "rollout.temperature",
                "vllm_kwargs.*": "rollout.vllm_args.*",
                "stop_strings": "rollout.stop",
                "vllm_cfg.tensor_parallel_size": "rollout.tensor",
                "colocated.enabled": "rollout.colocate",
                "colocated.resources.gpus_per_node": "rollout.gpus",
            }),
        },
        "megatron": _under("policy.megatron_cfg", LAYOUT | RECOMPUTE | _under("peft", LORA) | {
            "activation_checkpointing": "recompute.granularity:on",
            "peft.enabled": "lora.rank:on",
            "peft.dim": "lora.rank",
            "peft.lora_A_init_method": "lora.init",
            "optimizer.lr": "optimizer.lr",
            "optimizer.weight_decay": "optimizer.weight_decay",
            "optimizer.optimizer": "optimizer:name",
            "optimizer.adam_beta1": "optimizer.betas:first",
            "optimizer.adam_beta2": "optimizer.betas:second",
            "optimizer.adam_eps": "optimizer.eps",
            "optimizer.clip_grad": "optimizer.clip",
            "scheduler.lr_decay_style": "optimizer.schedule",
            "scheduler.lr_warmup_iters": "optimizer.warmup_steps:rollouts",
        }),
        "fsdp2": {
            **_under("policy.dtensor_cfg", _under("lora_cfg", LORA) | {
                "tensor_parallel_size": "parallel.tensor",
                "context_parallel_size": "parallel.context:by_hand",
                "activation_checkpointing": "recompute.granularity:on",
                "lora_cfg.enabled": "lora.rank:on",
                "lora_cfg.dim": "lora.rank",
                "lora_cfg.lora_A_init": "lora.init",
            }),
            **_under("policy.optimizer.kwargs", ADAMW),
            "policy.optimizer.name": "optimizer:torch_name",
            "policy.scheduler": "optimizer.schedule:torch",
            "policy.scheduler.name": "optimizer.schedule:torch",
        },
    },
)  # fmt: skip

TOOLS = (VERL, SKYRL, NEMO_RL)

SCHEDULES = ("constant", "linear", "cosine")
# For each of our keys, their words for its values, and ours.
WORDS: dict[str, dict[Any, Any]] = {
    "backend": {"megatron": "megatron", "fsdp": "fsdp2", "fsdp2": "fsdp2", "dp": "fsdp2"},
    "lora.type": {"lora": "fused", "canonical_lora": "canonical", "dora": "dora"},
    "lora.init": {"xavier": "xavier", "kaiming": "kaiming", "uniform": "kaiming"},
    "optimizer.schedule": {"constant_with_warmup": "constant"} | {name: name for name in SCHEDULES},
    "optimizer:name": dict.fromkeys(("AdamW", "adam"), "AdamW"),
    "optimizer:torch_name": {"torch.optim.AdamW": "AdamW"},
    "data.shuffle:sampler": {"random": True, "sequential": False},
    "model.dtype": {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32"},
    "rollout.engine": {"vllm": "vllm"},
    "grpo.reward": {"gsm8k": "gsm8k", "math": "math", "aime": "math"},
    "grpo.loss": {"vanilla": "grpo", "regular": "grpo", "dual_clip": "dual_clip", "gspo": "gspo", "cispo": "cispo"},
    "grpo.loss:advantage": {"grpo": "grpo"},
    "grpo.max_turns:loop": {"single_turn_agent": False, "tool_agent": True},
    "grpo.loss:average": {
        **dict.fromkeys(("token-mean", "token_mean", "token_mean_legacy", True), "token"),
        **dict.fromkeys(("seq-mean-token-mean", "sequence_mean", False), "sequence"),
        **dict.fromkeys(("seq-mean-token-sum-norm", "seq_mean_token_sum_norm"), "constant"),
    },
    "grpo.kl_coef:estimator": {"k3": "k3", "low_var_kl": "k3"},
    "grpo.tis_cap:on": {True: True, False: False, "token": True},
    "grpo.resample_rounds:on": {True: True, False: False, "filter": True},
}  # fmt: skip


ADVICE = {"recompute.granularity:on": "recompute.granularity (auto, none, selective or full)"}
# `replacement` matches a key by its last words, and these are too short for that.
SHORT = {"lora.dim": "lora.rank", "lora.r": "lora.rank", "lora.merge": "rollout.merge_lora"}
SHORT |= dict.fromkeys(("rollout.async", "grpo.async"), "rollout.overlap")


def replacement(key: str) -> str | None:
    """Returns what to write in its place, wherever in the recipe it was put; None if no other tool has such a key."""
    if key in SHORT:
        return f"is another tool's key; use {SHORT[key]}"
    words = key.lower().split(".")
    matches = [
        (_shared_ending(words, theirs.lower().split(".")), tool.name, ours)
        for tool in TOOLS
        for theirs, ours in tool.all_keys.items()
    ]
    # Of several matches, prefer our key in the section that the user wrote, and then one that is not the sampler's.
    shared, tool, ours = max(
        matches, key=lambda match: (match[0], match[2].startswith(words[0]), not match[2].startswith("rollout"))
    )
    if shared < (1 if "_" in words[-1] else 2):  # a plain word such as `name` is in every tool
        return None
    if ours.partition(":")[0].rpartition(".")[2] != words[-1] or shared > 2:
        advice = ADVICE.get(ours, ours.partition(":")[0])
        return f"is {tool}'s key; use {advice}, or convert the whole config with `lorafit import-config`"
    return None  # our own name in the wrong section, which the loader points out


def _shared_ending(first: list[str], second: list[str]) -> int:
    """Count the last words that two keys have in common."""
    return len(list(takewhile(bool, map(eq, reversed(first), reversed(second)))))
