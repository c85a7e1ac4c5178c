"""What validate-config says about a distillation."""

import math

import pytest

from lorafit.adapters.peft import write_adapter
from lorafit.plan.gpus import GIB
from lorafit.plan.memory import estimate
from lorafit.plan.report import forecast
from lorafit.plan.teacher import placed_teacher
from tests.plan.shapes import SHAPES, plan_for, problems_of, validate
from tests.reference import random_adapter

STUDENT, TEACHER = "Qwen3-0.6B", f"distill.teacher={SHAPES}/Qwen3-8B"
SERVER = "distill.teacher=http://127.0.0.1:1"
ON_THE_SAME_SERVER = "rollout.colocate=false rollout.server_url=http://127.0.0.1:1/v1"
WEIGHTS = 2 * 8_190_735_360 / GIB  # Qwen3-8B's published count, in bf16


def teacher_rows(words, ranks=1, gpu_memory=80):
    plan = plan_for(STUDENT, f"rollout.engine=vllm {words}", ranks, gpu_memory)
    return [phase.rows.get("teacher") for phase in estimate(plan)]


def test_a_second_model_is_in_both_phases_unless_it_is_offloaded():
    training, sampling = teacher_rows(f"{TEACHER} rollout.offload_base=false")
    assert sampling == pytest.approx(WEIGHTS, rel=0.01) and sampling <= training < 1.2 * WEIGHTS
    assert teacher_rows(f"{TEACHER} rollout.offload_base=true")[1] == 0
    assert teacher_rows(f"{TEACHER} distill.teacher_quantize=nf4")[0] < WEIGHTS / 2
    assert teacher_rows(SERVER) == [None, None]
    assert "teacher" in validate(STUDENT, TEACHER, "--gpu-memory", 80).output.partition("activations")[2]


def test_an_adapter_takes_its_weights_and_their_working_copy(tmp_path):
    spec = plan_for(STUDENT).spec
    write_adapter(tmp_path, spec, random_adapter(spec).items(), base_model="Qwen/Other")
    parameters = sum(map(math.prod, spec.shapes().values()))
    assert 6 <= teacher_rows(f"distill.teacher={tmp_path}")[0] * GIB / parameters < 12
    assert "was trained on Qwen/Other" in plan_for(STUDENT, f"distill.teacher={tmp_path}").warnings[-1]


def test_a_teacher_too_large_for_one_gpu_is_refused_there_and_sharded_over_several():
    assert problems_of(STUDENT, f"{TEACHER} rollout.engine=vllm", 1, 16)[0].startswith("Memory:")
    assert placed_teacher(plan_for(STUDENT, f"{TEACHER} rollout.engine=vllm", 8, 16)).settings.backend == "fsdp2"
    assert placed_teacher(plan_for(STUDENT, f"{TEACHER} rollout.engine=vllm", 8, 80)).settings.backend == "megatron"


def test_the_teachers_pass_is_in_the_forecast():
    near, far = (forecast(plan_for(STUDENT, words, gpu="H100")).training_seconds for words in (TEACHER, SERVER))
    assert near > 2 * far


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task=distill", "distill.teacher: is required"),
        (f"distill.teacher={SHAPES}/Llama-3.1-8B", "has another vocabulary"),
        (f"distill.teacher={SHAPES}", "distill.teacher: "),
        ("distill.teacher=localhost:8000", "distill.teacher: write each server as http://"),
        (f"{TEACHER} task=grpo grpo.reward=gsm8k", "distill: has no effect on GRPO"),
        (f"{TEACHER} grpo.loss=dapo", "grpo.loss: has no effect"),
        (f"{TEACHER} grpo.resample_rounds=2", "grpo.resample_rounds: has no effect"),
        (f"{TEACHER} grpo.reward_workers=2", "grpo.reward_workers: has no effect"),
        (f"{TEACHER} distill.teacher_name=big", "distill.teacher_name: has no effect"),
        (f"{SERVER} distill.teacher_quantize=nf4", "distill.teacher_quantize: has no effect"),
        (f"{SERVER} rollout.temperature=0.7", "rollout.temperature: a vLLM server scores"),
        (f"{SERVER} {ON_THE_SAME_SERVER} rollout.merge_lora=true", "would overwrite the teacher"),
        (f"distill.teacher={SHAPES / STUDENT}", "nothing to learn"),
    ],
)
def test_refusals_name_the_key(words, message):
    result = validate(STUDENT, *words.split())
    assert result.exit_code == 2 and message in " ".join(result.output.split())


def test_what_teaches_nothing_is_warned_of():
    assert "only logged" in plan_for(STUDENT, f"{TEACHER} grpo.reward=gsm8k").warnings[-1]
