"""tinker-cookbook's recipes, unmodified, on made-up sums. Each fails unless it trained as it should."""

import asyncio
import json
import math
import runpy
from contextlib import chdir
from unittest.mock import patch

import datasets

NEAR_ZERO = 1e-3  # a KL between the trainer and the sampler, which differ only by rounding
SUMS = [(f"What is {a} + {b}?", a + b) for a in range(1, 5) for b in (2, 3)]
# load_dataset takes a folder of a data set's name under the working folder before it asks the hub.
FILES = {
    "chats.jsonl": [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": f"It is {total}."}]}
        for asked, total in SUMS
    ],
    "zwhe99/DeepMath-103K/train.jsonl": [{"question": asked} for asked, _ in SUMS],
    **{
        f"Anthropic/hh-rlhf/{split}.jsonl": [
            {
                side: f"\n\nHuman: {asked}\n\nAssistant: It is {total + off}."
                for off, side in enumerate(["chosen", "rejected"])
            }
            for asked, total in SUMS
        ]
        for split in ("train", "test")
    },
}
RL = ["groups_per_batch=2", "group_size=4", "max_tokens=8", "lora_rank=8", "eval_every=0"]
SFT = ["dataset=chats.jsonl", "batch_size=2", "max_length=256", "lora_rank=8"]


class Cookbook:
    """The SDK's variables must point at the server of `model`."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        for name, rows in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, name, recipe, *words, steps=2, if_exists="delete"):
        """As `python -m tinker_cookbook.recipes.RECIPE` does. Returns each step's metrics."""
        shared = [f"model_name={self.model}", "renderer_name=role_colon", f"log_path={self.folder / name}"]
        argv = [recipe, *shared, f"behavior_if_log_dir_exists={if_exists}", f"max_steps={steps}", *words]
        cache = patch.object(datasets.config, "HF_DATASETS_CACHE", self.folder / "datasets")
        with chdir(self.folder), patch("sys.argv", argv), cache:
            runpy.run_module(f"tinker_cookbook.recipes.{recipe}", run_name="__main__")
        return self.metrics(name, steps)

    def metrics(self, name, steps):
        rows = self.lines(name, "metrics")
        assert {row["step"] for row in rows} >= set(range(steps)), rows
        assert self.lines(name, "checkpoints")[-1]["name"] == "final"
        return rows

    def lines(self, name, file):
        return [json.loads(line) for line in (self.folder / name / f"{file}.jsonl").read_text().splitlines()]


def near(rows, key, expected):
    first = next(row[key] for row in rows if key in row)
    assert abs(first - expected) < NEAR_ZERO, (key, first)
    return {key: first}


def chat_sft(book):
    rows = book.run("chat_sft", "chat_sl.train", *SFT, "learning_rate=1e-3", steps=4)
    losses = [row["train_mean_nll"] for row in rows if "train_mean_nll" in row]
    assert losses[-1] < losses[0], losses
    return {"train_mean_nll": [losses[0], losses[-1]]}


def math_rl(book):
    return near(book.run("math_rl", "math_rl.train", *RL), "optim/kl_sample_train_v1", 0)


def async_math_rl(book):
    rows = book.run("async_math_rl", "math_rl.train", *RL, "max_steps_off_policy=1", steps=3)
    return near(rows, "optim/kl_sample_train_v1", 0)


def multi_turn_rl(book):
    words = ["batch_size=1", "group_size=2", "max_tokens=4", "eval_every=0"]
    rows = book.run("multi_turn_rl", "multiplayer_rl.guess_number.train", *words)
    return near(rows, "optim/kl_sample_train_v1", 0) | {"turns": rows[0]["env/all/turns_per_episode"]}


def dpo(book):
    rows = book.run("dpo", "preference.dpo.train", "dataset=hhh", "batch_size=2", "max_length=256")
    return near(rows, "dpo_loss", math.log(2))


def on_policy_distillation(book, *teacher):
    words = [f"teacher_model={book.model}", "dataset=deepmath", *RL, *teacher]
    rows = book.run("on_policy_distillation", "distillation.on_policy_distillation", *words)
    return {"teacher_kl": rows[0]["teacher_kl"]} if teacher else near(rows, "teacher_kl", 0)


def distillation_from_an_adapter(book):
    book.run("teacher", "chat_sl.train", *SFT, "learning_rate=1e-2")
    found = on_policy_distillation(
        book, f"teacher_checkpoint={book.lines('teacher', 'checkpoints')[-1]['sampler_path']}"
    )
    assert found["teacher_kl"] > NEAR_ZERO, found
    return found


def top_k_distillation(book):
    """The cookbook has this method as a function, with no command of its own."""
    from tinker_cookbook.distillation import datasets, train_off_policy
    from tinker_cookbook.supervised import data, types

    common = types.ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=book.model, renderer_name="role_colon", max_length=256, batch_size=2
    )
    rows = data.FromConversationFileBuilder(common_config=common, file_path=str(book.folder / "chats.jsonl"))
    teacher = datasets.TeacherConfig(base_model=book.model)
    config = train_off_policy.Config(
        dataset_configs=[train_off_policy.DatasetWithTeacher(dataset_builder=rows, teacher_config=teacher)],
        model_name=book.model, renderer_name="role_colon", recipe_name="top_k", log_path=str(book.folder / "top_k"),
        learning_rate=1e-4, lora_rank=8, batch_size=2, max_steps=2,
    )  # fmt: skip
    asyncio.run(train_off_policy.main(config))
    losses = [row["train/loss:sum"] for row in book.metrics("top_k", 2)]
    assert all(0 < loss < math.inf for loss in losses), losses
    return {"loss:sum": losses}


def resume(book):
    words = [*SFT, "lr_schedule=constant", "save_every=1"]
    book.run("resume", "chat_sl.train", *words)
    # The last record says that the epoch is over. Without it, the run looks as if it had been killed.
    *earlier, _ = book.lines("resume", "checkpoints")
    (book.folder / "resume" / "checkpoints.jsonl").write_text("".join(json.dumps(each) + "\n" for each in earlier))
    steps = [row["step"] for row in book.run("resume", "chat_sl.train", *words, steps=4, if_exists="resume")]
    assert steps.count(0) == 1, steps
    return {"steps": steps}


def download(book):
    from tinker_cookbook import weights

    book.run("download", "chat_sl.train", *SFT, steps=1)
    folder = book.folder / "downloaded"
    weights.download(tinker_path=book.lines("download", "checkpoints")[-1]["state_path"], output_dir=str(folder))
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 8
    return {"bytes": (folder / "adapter_model.safetensors").stat().st_size}


RECIPES = {
    recipe.__name__: recipe
    for recipe in (
        *(chat_sft, math_rl, async_math_rl, multi_turn_rl, dpo),
        *(on_policy_distillation, distillation_from_an_adapter, top_k_distillation, resume, download),
    )
}
