"""Other tools' configs become recipes, and their keys in a recipe are refused with our own."""

import pytest
import yaml

from lorafit.config.explain import known_keys
from lorafit.config.foreign_keys import TOOLS
from lorafit.config.load import load_config
from lorafit.config.yaml_text import dotted_items
from lorafit.errors import InputError
from lorafit.importers.settings import UNKNOWN, read_settings
from lorafit.importers.trainers import TRAINERS
from tests.commands import invoke

TOKEN_MEAN = {"loss": "dapo", "clip_high": 0.2, "resample_rounds": 0, "overlong_tokens": 0}
VERL_SCRIPT = r"""
RANK=${RANK:-8}; LENGTH=$((256 * 2))  # actor_rollout_ref.rollout.n=99
M=actor_rollout_ref.actor.megatron
LAYOUT=(
    $M.tensor_model_parallel_size=2
    +$M.override_transformer_config.recompute_granularity=full
    +$M.override_transformer_config.recompute_method=block
    +$M.override_transformer_config.recompute_num_layers=3
    +$M.override_transformer_config.recompute_modules='[core_attn]'
)
python3 -m verl.trainer.main_ppo "${LAYOUT[@]}" \
    actor_rollout_ref.model.path="owner/name" actor_rollout_ref.model.lora.rank=$RANK \
    actor_rollout_ref.model.lora_alpha=99 \
    data.train_batch_size=64 actor_rollout_ref.actor.ppo_mini_batch_size=16 trainer.total_training_steps=10 \
    data.max_prompt_length=100 data.max_response_length=$LENGTH actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.actor.optim.lr=3e-5 actor_rollout_ref.actor.kl_loss_coef=0.1 \
    algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=3 \
    trainer.n_gpus_per_node=8 trainer.project_name='my project' "$@"
"""


@pytest.fixture
def imported(tmp_path):
    """The recipe, and what the command said about it."""

    def run(text, name="run.sh", *words):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        result = invoke("import-config", tmp_path / name, *words)
        assert result.exit_code == 0, result.output
        (tmp_path / "recipe.yaml").write_text(result.stdout)
        load_config(tmp_path / "recipe.yaml", flags={"model.path": "a/b", "data.train": "c/d"})
        return yaml.safe_load(result.stdout), result.stderr

    return run


@pytest.mark.parametrize(
    "text", [VERL_SCRIPT, VERL_SCRIPT.replace("\n", "\r\n").encode("utf-16")], ids=["utf8", "windows"]
)
def test_a_verl_script(imported, text):
    recipe, said = imported(text)
    assert recipe == {
        "task": "grpo",
        "backend": "megatron",
        "model": {"path": "owner/name"},
        "data": {"max_length": 612},
        "lora": {"rank": 8, "type": "fused", "init": "xavier"},
        "recompute": {"granularity": "full", "method": "block", "num_layers": 3},
        "parallel": {"tensor": 2},
        "optimizer": {"lr": 3e-5, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0.01},
        "train": {"batch_size": 16, "steps": 40},
        "grpo": {"group_size": 4, "steps_per_rollout": 4, "tis_cap": 3, "dual_clip": 3, **TOKEN_MEAN},
        "rollout": {"merge_lora": False, "max_new_tokens": 512},
    }
    left_out = {line.strip().rpartition(".")[2] for line in said.splitlines() if line.startswith("  ")}
    assert left_out == {"recompute_modules", "lora_alpha", "n_gpus_per_node", "project_name"}
    assert "--nproc 8" in said and "Still to set: data.train, grpo.reward" in said


@pytest.mark.parametrize(
    ("switch", "expected"),
    [("true", {"granularity": "full", "method": "uniform", "num_layers": 2}), ("false", {"granularity": "none"})],
)
def test_verls_older_recompute_spelling(imported, switch, expected):
    text = f"""
    actor_rollout_ref:
      model:
        enable_gradient_checkpointing: {switch}
        gradient_checkpointing_kwargs:
          activations_checkpoint_granularity: full
          activations_checkpoint_method: uniform
          activations_checkpoint_num_layers: 2
    """
    assert imported(text, "ppo.yaml")[0]["recompute"] == expected


def test_verl_on_fsdp(imported):
    keys = "lora_rank=4 enable_gradient_checkpointing=True target_modules=[q_proj,v_proj]"
    recipe, _ = imported("python " + " ".join(f"actor_rollout_ref.model.{key}" for key in keys.split()))
    assert (recipe["backend"], recipe["recompute"]) == ("fsdp2", {"granularity": "full"})
    assert recipe["lora"] == {"rank": 4, "alpha": 16, "target_modules": ["q_proj", "v_proj"]}


def test_skyrl_with_its_own_gpus_for_sampling(imported):
    text = """
    trainer:
      strategy: megatron
      placement: {colocate_all: false}
      policy:
        model: {lora: {rank: 32, alpha: 64, init_method: normal}}
        megatron_config: {lora_config: {lora_type: canonical_lora, merge_lora: false}}
      algorithm:
        use_tis: false
        off_policy_correction: {tis_ratio_type: token, token_tis_ratio_clip_high: 4.0}
        eps_clip_high: 0.3
        use_kl_loss: false
        dynamic_sampling: {type: filter, max_sample_batches: 5}
    generator: {inference_engine: {num_engines: 2, tensor_parallel_size: 2}}
    """
    recipe, said = imported(text, "sky.yml", "trainer.policy.model.lora.rank=2")
    assert recipe["lora"] == {"rank": 2, "alpha": 64, "type": "canonical"} and "no normal" in said
    assert recipe["rollout"] == {"colocate": False, "merge_lora": False, "tensor": 2, "gpus": 4, "max_new_tokens": 1024}
    assert recipe["grpo"] == {
        "loss": "dapo",
        "reward": "gsm8k",
        "group_size": 5,
        "steps_per_rollout": 4,
        "tis_cap": 4,
        "clip_high": 0.3,
        "resample_rounds": 4,
        "overlong_tokens": 0,
    }


def test_nemo_rl_with_the_file_that_it_builds_on(imported, tmp_path):
    (tmp_path / "base.yaml").write_text("""
    grpo: {num_prompts_per_step: 8, num_generations_per_prompt: 4, max_num_steps: 1000000, max_num_epochs: 2}
    loss_fn: {use_importance_sampling_correction: false, sequence_level_importance_ratios: true}
    policy:
      train_global_batch_size: 16
      max_total_sequence_length: 100
      generation:
        max_new_tokens: ${policy.max_total_sequence_length}
      dtensor_cfg: {enabled: true, lora_cfg: {enabled: true, dim: 99}}
      megatron_cfg: {enabled: false, activation_checkpointing: false, recompute_granularity: full}
    """)
    text = """
    defaults: base.yaml
    policy: {megatron_cfg: {enabled: true, peft: {enabled: true, dim: 4, target_modules: []}}}
    """
    recipe, said = imported(text, "child.yaml")
    assert (recipe["backend"], recipe["recompute"]) == ("megatron", {"granularity": "none"})
    assert recipe["lora"] == {"rank": 4, "init": "xavier", "type": "fused"} and "lora_cfg.dim" in said
    assert recipe["train"] == {"batch_size": 4, "epochs": 2}
    defaults = {"kl_coef": 0.01, "kl_cap": 10, "reward": "math"}
    assert recipe["grpo"] == {"group_size": 4, "steps_per_rollout": 2, "tis_cap": None, "loss": "gspo"} | defaults
    assert recipe["rollout"] == {"max_new_tokens": 50}


@pytest.mark.parametrize(
    ("words", "loss"),
    [
        ("policy_loss_type=cispo", "cispo"),
        ("loss_reduction=seq_mean_token_sum_norm", "dr_grpo"),
        ("loss_reduction=token_mean", "dapo"),
        ("loss_reduction=sequence_mean", "grpo"),
    ],
)
def test_the_loss(imported, words, loss):
    assert imported(f"run trainer.algorithm.{words}")[0]["grpo"]["loss"] == loss


def holds(recipe, expected):
    """`expected` has dotted keys; ... stands for one that must be absent."""
    found = dict(dotted_items("", recipe))
    assert {key: found.get(key, ...) for key in expected} == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "torchrun -m verl.trainer.fsdp_sft_trainer model.lora_rank=8 trainer.total_training_steps=200",
            {"optimizer.schedule": "cosine", "optimizer.warmup_steps": 20, "optimizer.betas": [0.9, 0.95],
             "optimizer.lr": 1e-5, "train.batch_size": 256, "data.max_length": 1024, "data.columns.prompt": "question"},
        ),
        (
            "run model.partial_pretrain=a/b optim.lr_scheduler_type=constant",
            {"optimizer.schedule": "cosine", "train.epochs": 4, "optimizer.lr": ..., "optimizer.warmup_steps": ...},
        ),
        (
            "# not fsdp_sft_trainer.py\ntorchrun -m verl.trainer.sft_trainer model.lora_rank=8 optim.warmup_style=null",
            {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0, "optimizer.lr": 1e-3},
        ),
        (
            "python -m verl.trainer.main_ppo trainer.save_freq=5",
            {"task": "grpo", "grpo.loss": "dapo", "grpo.tis_cap": None, "train.epochs": 30},
        ),
        (
            "python -m skyrl.train.main_sft model.lora.rank=8",
            {"task": "sft", "backend": "megatron", "train.batch_size": 4, "lora.alpha": 16, "optimizer.lr": 1e-6},
        ),
        (
            "uv run examples/run_sft.py policy.model_name=a/b",
            {"optimizer.weight_decay": 0.1, "optimizer.eps": 1e-5, "optimizer.betas": [0.9, 0.98], "train.steps": 60},
        ),
        (
            "uv run examples/run_grpo.py policy.model_name=a/b",
            {"task": "grpo", "grpo.group_size": 16, "grpo.kl_coef": 0.01, "optimizer.warmup_steps": 50},
        ),
        ("run model.lora_rank=8 model.partial_pretrain=a/b optim.lr=$(lr)", {"optimizer.lr": ...}),
    ],
)  # fmt: skip
def test_each_trainer_has_its_own_defaults(imported, script, expected):
    holds(imported(script)[0], expected)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "algorithm.adv_estimator=grpo +data.apply_chat_template_kwargs.enable_thinking=False data.prompt_key=ask "
            "data.trust_remote_code=True trainer.logger=[console,wandb] trainer.max_actor_ckpt_to_keep=2 "
            "actor_rollout_ref.actor.optim.lr_warmup_steps=10 actor_rollout_ref.actor.tis_imp_ratio_cap=3",
            {"model.chat_template_kwargs.enable_thinking": False, "data.columns.prompt": "ask", "checkpoint.keep": 2,
             "model.trust_remote_code": True, "train.loggers": ["wandb"], "optimizer.warmup_steps": 40,
             "grpo.tis_cap": 3},
        ),
        (
            "data.prompt_key=extra data.prompt_dict_keys=[question] data.response_key=reply",
            {"data.columns.prompt": "extra.question", "data.columns.completion": "reply"},
        ),
        (
            "data.multiturn.enable=true data.multiturn.messages_key=turns data.multiturn.tools_key=tools",
            {"data.columns.messages": "turns", "data.columns.tools": ..., "data.columns.prompt": ...},
        ),
        (
            "dataset_name=a/b dataset_split='train[:100]' eval_dataset_name=c/d eval_dataset_split=test num_epochs=3",
            {"data.train.split": "train[:100]", "data.eval.path": "c/d", "data.eval.split": "test", "train.epochs": 3},
        ),
        (
            "train_datasets=[a/b,c/d] train_dataset_splits=[x,z]",
            {"data.train": [{"path": "a/b", "split": "x", "weight": 1}, {"path": "c/d", "split": "z", "weight": 1}]},
        ),
        (
            "generator.chat_template_kwargs='{enable_thinking: false}' "
            "trainer.policy.optimizer_config.num_warmup_steps=5",
            {"model.chat_template_kwargs.enable_thinking": False, "optimizer.warmup_steps": 5},
        ),
        (
            "data.train.data_path=a/b data.train.subset=main data.train.split=all data.train.split_validation_size=0.1 "
            "data.default.input_key=ask policy.tokenizer.chat_template=default policy.max_grad_norm=null "
            "policy.tokenizer.chat_template_kwargs.enable_thinking=true",
            {"data.train.config": "main", "data.train.split": "all", "data.eval_fraction": 0.1, "optimizer.clip": None,
             "data.columns.prompt": "ask", "model.chat_template": ...,
             "model.chat_template_kwargs.enable_thinking": True},
        ),
        (
            "policy.megatron_cfg.enabled=true policy.megatron_cfg.optimizer.adam_beta2=0.95",
            {"optimizer.betas": [0.9, 0.95]},
        ),
    ],
)  # fmt: skip
def test_every_key_that_we_have_is_carried(imported, words, expected):
    recipe, said = imported(f"run {words}")
    holds(recipe, expected)
    assert "Not carried over" not in said


@pytest.mark.parametrize(
    ("words", "dual_clip", "kl_cap", "said"),
    [
        ("actor_rollout_ref.actor.clip_ratio_c=10 actor_rollout_ref.actor.use_kl_loss=True", 10, 10, ""),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=gspo", ..., ..., ""),
        ("actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_type=mse", 3, 10, "has no mse"),
        ("trainer.algorithm.policy_loss_type=dual_clip", 3, 10, ""),
        ("trainer.algorithm.clip_ratio_c=5 trainer.algorithm.use_kl_loss=false", ..., ..., "no dual clip"),
        ("loss_fn.ratio_clip_c=4 loss_fn.kl_output_clamp_value=null", 4, ..., ""),
        ("loss_fn.ratio_clip_c=null loss_fn.kl_output_clamp_value=5", ..., 5, ""),
    ],
)  # fmt: skip
def test_the_dual_clip_and_the_kl_cap_are_on_where_the_source_has_them(imported, words, dual_clip, kl_cap, said):
    recipe, output = imported(f"run {words}")
    holds(recipe, {"grpo.dual_clip": dual_clip, "grpo.kl_cap": kl_cap})
    assert said in output if said else "Not carried over" not in output


@pytest.mark.parametrize(
    ("words", "reward"),
    [
        ("@.path=score.py", {"name": "score.py:compute_score", "style": "verl"}),
        (
            "reward.@.path=file://score.py reward.@.name=f +reward.@.reward_kwargs.judge.n=2 +@.reward_kwargs.url=null",
            {"name": "score.py:f", "style": "verl", "args": {"judge": {"n": 2}, "url": None}},
        ),
        ("@.path=score.py @.name=$(pick)", None),
        ("@.path=pkg://my.rewards", None),
    ],
)
def test_verls_reward_function(imported, tmp_path, words, reward):
    (tmp_path / "score.py").touch()
    recipe, said = imported(f"python -m verl.trainer.main_ppo {words.replace('@', 'custom_reward_function')}")
    assert recipe["grpo"].get("reward") == reward
    assert ("custom_reward_function.path" in said) == ("data.train, grpo.reward" in said) == (reward is None)


def test_nemo_rls_chain_of_schedulers_and_a_section_set_to_null(imported):
    text = """
    data:
      train: [{data_path: a/b, split: x, output_key: reply}, {dataset_name: gsm8k}]
      validation: {data_path: c/d}
    policy:
      optimizer: {name: torch.optim.AdamW}
      scheduler:
        - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 7}}
        - {name: torch.optim.lr_scheduler.CosineAnnealingLR, kwargs: {T_max: 100}}
        - {milestones: [7]}
    """
    recipe, _ = imported(text, "sft.yaml", "data.validation=null")
    holds(recipe, {"optimizer.schedule": "cosine", "optimizer.warmup_steps": 7, "data.eval": ...})
    first, second = recipe["data"]["train"]
    assert first == {"path": "a/b", "split": "x", "columns": {"completion": "reply"}}
    assert second == {"path": "openai/gsm8k", "config": "main"}


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("run model.partial_pretrain=a/b", "warms up for 10% of the run"),
        ("run actor_rollout_ref.rollout.n=4", "PPO with a critic"),
        ("run train_datasets=[a/b]", "only a conversation's last reply"),
        ("run sft.max_num_steps=9000", "stops sooner than train.steps"),
        ("run data.train.dataset_name=squad data.train.split=train", "own code prepares squad"),
    ],
)
def test_what_cannot_be_followed_is_said(imported, script, said):
    assert said in imported(script)[1]


def test_a_value_that_we_refuse_is_listed_and_lora_that_is_off_is_said(imported):
    recipe, said = imported("run actor_rollout_ref.rollout.n=1 actor_rollout_ref.model.lora_rank=0")
    assert "group_size" not in recipe["grpo"] and "lora" not in recipe
    assert "  actor_rollout_ref.rollout.n\n" in said and "check lora.rank" in said


def test_a_script_is_read_and_never_run(tmp_path):
    (tmp_path / "run.sh").write_text(
        f"""
        A=$(touch {tmp_path}/ran; echo "1"); B=1; C="x.c=3 x.d=4"
        : "${{D:=$HOME/five}}"
        if [ -n "$FAST" ]; then B=2; fi
        cat <<EOF
        don't x.z=0
        EOF
        echo x.y=0
        run x.a=$A x.b=$B $C "x.e=$D" x.f=`touch {tmp_path}/ran` x.g=$UNSET x.h='$B #' x.i=$((9 ** 9 ** 9))
        """
    )
    settings = read_settings([tmp_path / "run.sh"], [])
    assert {key for key, value in settings.items() if value == UNKNOWN} == {"x.a", "x.b", "x.f", "x.g", "x.i"}
    assert [settings.get(f"x.{key}") for key in "cdehyz"] == [3, 4, "~/five", "$B #", None, None]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.sh", "ls\nrun a.b='c", "line 2: a quote"),
        ("a.sh", "echo hello", "no key of verl"),
        ("a.yaml", "defaults: a.yaml", "lead back to it"),
        ("a.yaml", "- a", "no `key: value` lines"),
    ],
)
def test_what_cannot_be_imported_names_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    result = invoke("import-config", tmp_path / name)
    assert result.exit_code == 2 and cause in result.stderr


def test_an_existing_recipe_is_not_overwritten(tmp_path):
    words = ["import-config", "trainer.policy.model.lora.rank=4", "--output", tmp_path / "new.yaml"]
    assert invoke(*words).exit_code == 0 and "rank: 4" in (tmp_path / "new.yaml").read_text()
    assert invoke(*words).exit_code == 2


def test_the_tables_name_only_keys_that_we_have():
    named = [key for tool in TOOLS for key in tool.all_keys.values() if not key.startswith("--")]
    named += [key for trainer in TRAINERS for keys in (*trainer.defaults.values(), trainer.notes) for key in keys]
    assert {".".join(key.partition(":")[0].split(".")[:2]) for key in named} <= {"optimizer", *known_keys()}


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("model.enable_gradient_checkpointing", "recompute.granularity"),
        ("model.gradient_checkpointing_kwargs.activations_checkpoint_method", "recompute.method"),
        ("recompute.activations_checkpoint_num_layers", "recompute.num_layers"),
        ("megatron.override_transformer_config.recompute_granularity", "recompute.granularity"),
        ("actor_rollout_ref.model.lora.rank", "lora.rank"),
        ("parallel.tensor_model_parallel_size", "parallel.tensor"),
        ("lora.dim", "lora.rank"),
        ("lora.lora_alpha", "lora.alpha"),
    ],
)
def test_another_tools_key_is_refused_with_ours(key, ours):
    with pytest.raises(InputError, match=f"{key}: .*use {ours}"):
        load_config(None, [f"{key}=1"], {"model.path": "a/b", "data.train": "c/d"})


@pytest.mark.parametrize(
    ("words", "max_turns", "said"),
    [
        (
            "@.enable=True @.max_assistant_turns=5 @.format=hermes @.tool_config_path=t.yaml",
            5,
            "grpo.tools by hand",
        ),
        ("@.enable=True @.max_assistant_turns=5 @.max_user_turns=2", 3, "several turns"),
        ("actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent @.enable=False", ..., "no limit on turns"),
        ("@.enable=False @.max_assistant_turns=5", ..., "the source plays one turn"),
        ("generator.max_turns=4 generator.max_input_length=3000", 4, "several turns"),
        ("grpo.max_rollout_turns=6", 6, "several turns"),
        ("grpo.max_rollout_turns=1", ..., ""),
    ],
)
def test_several_turns(imported, words, max_turns, said):
    recipe, output = imported(f"run {words.replace('@', 'actor_rollout_ref.rollout.multi_turn')}")
    holds(recipe, {"grpo.max_turns": max_turns} | ({"data.max_length": 4024} if "input_length" in words else {}))
    assert said in " ".join(output.split()) if said else "turn" not in output


VERL_ASYNC = "-m verl.experimental.fully_async_policy.fully_async_main actor_rollout_ref.actor.ppo_mini_batch_size=32"
NEMO_ASYNC = "run_grpo.py grpo.async_grpo.enabled=true"


@pytest.mark.parametrize(
    ("words", "overlap", "steps_per_rollout"),
    [
        (VERL_ASYNC, 4, None),
        (f"{VERL_ASYNC} async_training.staleness_threshold=1 async_training.trigger_parameter_sync_step=1", 1, None),
        (f"{VERL_ASYNC} async_training.staleness_threshold=0 async_training.require_batches=2", None, 8),
        ("-m verl.experimental.one_step_off_policy.main_ppo data.train_batch_size=512", 3, None),
        ("main_base trainer.fully_async.enabled=true trainer.train_batch_size=256", 4, None),
        ("main_fully_async.py trainer.fully_async.max_staleness_steps=2 trainer.train_batch_size=256", 2, None),
        ("main_base trainer.fully_async.max_staleness_steps=2", None, 4),
        (NEMO_ASYNC, 1, None),
        (
            f"{NEMO_ASYNC} grpo.async_grpo.max_trajectory_age_steps=8",
            8,
            None,
        ),
        ("run_grpo.py grpo.async_grpo.enabled=false grpo.async_grpo.max_trajectory_age_steps=8", None, None),
    ],
)
def test_async_settings_become_an_age_in_optimizer_steps(imported, words, overlap, steps_per_rollout):
    recipe, _ = imported(f"python {words}")
    assert (recipe["rollout"].get("overlap"), recipe["grpo"].get("steps_per_rollout")) == (overlap, steps_per_rollout)


def test_verls_async_trainer_counts_prompts_and_syncs(imported):
    recipe, _ = imported(f"python {VERL_ASYNC} rollout.total_rollout_steps=1280 trainer.save_freq=5")
    assert (recipe["train"]["steps"], recipe["checkpoint"]["every"], recipe["rollout"]["colocate"]) == (40, 20, False)
