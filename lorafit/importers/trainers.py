"""Each tool's trainers, and the defaults by which they differ from ours and change the result.

The defaults are under our keys, as `config/foreign_keys.py` spells them.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lorafit.config.foreign_keys import NEMO_RL, SKYRL, VERL, Tool

type Defaults = dict[str, Any]


@dataclass(frozen=True)
class ForeignTrainer:
    name: str
    tool: Tool
    task: Literal["sft", "grpo"]
    program: str  # a pattern for the module or file that a launch script starts
    prefixes: tuple[str, ...]  # of keys that the tool's later trainers lack; a key is matched with a dot after it
    defaults: dict[str, Defaults]  # under `any`, and under a backend
    notes: dict[str, str] = field(default_factory=dict)  # for defaults that we cannot follow, unless the key is stated
    backend: str = "fsdp2"  # where none is stated
    unread: tuple[str, ...] = ()  # the tool's keys that this trainer accepts and ignores


CONSTANT_RATE = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0, "optimizer.weight_decay": 0.01}
RL_LOSS = {"grpo.loss:average": "token", "grpo.tis_cap:on": False, "grpo.kl_cap": 10.0}

VERL_LORA: dict[str, Defaults] = {
    "megatron": {"lora.type": "fused", "lora.init": "xavier"},
    "fsdp2": {"lora.alpha": 16},
}
VERL_SFT = CONSTANT_RATE | {"train.epochs": 4, "train.batch_size:rollout": 256, "data.max_length": 1024}
NEMO_LORA = {"lora.rank": 8, "lora.init": "xavier"}
NEMO_RATE = CONSTANT_RATE | {"optimizer.lr": 5e-6}

VERL_PPO = ForeignTrainer(
    "verl's PPO trainer", VERL, "grpo", r"main_ppo|main_dapo",
    ("actor_rollout_ref.", "algorithm.", "data.max_prompt_length", "data.max_response_length"),
    VERL_LORA | {
        "any": CONSTANT_RATE | RL_LOSS | {
            "optimizer.lr": 1e-6,
            "train.epochs": 30,
            "train.batch_size": 256,
            "train.batch_size:rollout": 1024,
            "data.max_length:prompt": 512,
            "rollout.max_new_tokens": 512,
            "rollout.merge_lora": False,
            "grpo.dual_clip": 3.0,
            "grpo.reward:function": "compute_score",
            "grpo.kl_coef:on": False,
            "grpo.kl_coef": 0.001,
        },
    },
    {"grpo.loss:advantage": "Without algorithm.adv_estimator, verl runs PPO with a critic. This recipe is GRPO."},
)  # fmt: skip
SKYRL_RL = ForeignTrainer(
    "SkyRL's RL trainer", SKYRL, "grpo", r"main_base",
    ("trainer.", "generator.", "environment.", "data."),
    {
        "any": CONSTANT_RATE | RL_LOSS | {
            "optimizer.lr": 1e-6,
            "lora.alpha": 16,
            "train.batch_size": 256,
            "train.batch_size:rollout": 1024,
            "data.max_length:prompt": 512,
            "rollout.max_new_tokens": 1024,
            "rollout.overlap": 4,
            "grpo.group_size": 5,
            "grpo.dual_clip:if_named": 3.0,
            "grpo.kl_coef": 0.001,
            "grpo.resample_rounds": 30,
            "grpo.reward": "gsm8k",
        },
        "megatron": {"lora.type": "fused"},
        "fsdp2": {"rollout.merge_lora": False},
    },
)  # fmt: skip


def _running_ahead(
    trainer: ForeignTrainer, name: str, program: str, prefixes: tuple[str, ...], more: Defaults
) -> ForeignTrainer:
    """Return this trainer's async form, whose sampler has GPUs of its own."""
    shared = trainer.defaults["any"] | {"rollout.overlap:on": True, "rollout.colocate": False} | more
    return replace(trainer, name=name, program=program, prefixes=prefixes, defaults=trainer.defaults | {"any": shared})


# Within a tool, the first that a config's keys point to is taken.
TRAINERS = (
    _running_ahead(
        VERL_PPO, "verl's fully async trainer", r"fully_async_main", ("async_training.",),
        {"rollout.overlap": 0.1, "rollout.overlap:updates": 4},
    ),
    _running_ahead(
        VERL_PPO, "verl's one-step-off trainer", r"one_step_off", ("rollout.nnodes",), {"rollout.overlap": 1},
    ),
    VERL_PPO,
    ForeignTrainer(
        "verl's fsdp_sft_trainer", VERL, "sft", r"fsdp_sft_trainer",
        (
            "model.partial_pretrain", "model.strategy", "model.fsdp_config.", "data.prompt_", "data.response_",
            "data.multiturn.", "optim.warmup_steps_ratio", "use_remove_padding", "ulysses_sequence_parallel_size",
            "optim.lr_scheduler.",
        ),
        VERL_LORA | {
            "any": VERL_SFT | {
                "optimizer.lr": 1e-5,
                "optimizer.schedule": "cosine",
                "optimizer.betas": [0.9, 0.95],
                "optimizer.warmup_steps:share": 0.1,
                "data.columns:multiturn": False,
                "data.columns.prompt": "question",
                "data.columns.completion": "answer",
            },
        },
        unread=("optim.lr_scheduler_type", "optim.warmup_style", "optim.lr_warmup_steps"),
    ),
    ForeignTrainer(
        "verl's sft_trainer", VERL, "sft", r"\bsft_trainer", (),
        VERL_LORA | {"any": VERL_SFT | {"optimizer.lr": 1e-3}},
    ),
    SKYRL_RL,
    _running_ahead(SKYRL_RL, "SkyRL's fully async trainer", r"main_fully_async", ("trainer.fully_async.",), {}),
    ForeignTrainer(
        "SkyRL's SFT trainer", SKYRL, "sft", r"main_sft", (),
        {
            "any": CONSTANT_RATE | {
                "optimizer.lr": 1e-6,
                "lora.alpha": 16,
                "train.batch_size": 4,
                "data.train:equal_weights": True,
            },
            "megatron": {"lora.type": "fused"},
        },
        {
            "data.train:turns": "By default SkyRL trains only a conversation's last reply. lorafit trains every reply.",
            "data.max_length": "SkyRL cuts no example by default. lorafit cuts at data.max_length, so check it.",
        },
        backend="megatron",
    ),
    ForeignTrainer(
        "NeMo-RL's GRPO", NEMO_RL, "grpo", r"run_grpo\w*\.py",
        ("grpo.", "loss_fn.", "policy.generation."),
        {
            "any": NEMO_LORA | NEMO_RATE | RL_LOSS | {
                "train.batch_size:rollout": 32,
                "train.batch_size:samples": 512,
                "data.max_length": 512,
                "rollout.overlap": 1,
                "grpo.group_size": 16,
                "grpo.kl_coef": 0.01,
                "grpo.resample_rounds": 10,
                "grpo.overlong_tokens:on": False,
                "grpo.overlong_tokens": 128,
                "grpo.reward": "math",
            },
            "megatron": {"lora.type": "fused", "optimizer.warmup_steps:rollouts": 13},
            "fsdp2": {"optimizer.warmup_steps:rollouts": 50},
        },
        {"grpo.loss:baseline": "By default NeMo-RL leaves a sample out of its own baseline. lorafit does not."},
    ),
    ForeignTrainer(
        "NeMo-RL's SFT", NEMO_RL, "sft", r"run_sft\.py", (),
        {
            "any": NEMO_LORA | NEMO_RATE | {
                "optimizer.weight_decay": 0.1,
                "optimizer.betas": [0.9, 0.98],
                "optimizer.eps": 1e-5,
                "train.steps:cap": 60,
                "data.max_length": 1024,
            },
            "megatron": {"lora.type": "fused", "optimizer.warmup_steps:rollouts": 50},
        },
        {"model.chat_template": "NeMo-RL's sft.yaml has a plain template of its own. This recipe uses the model's."},
    ),
)  # fmt: skip
