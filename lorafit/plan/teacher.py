"""Where a teacher that is a second model goes: frozen, on the student's own ranks."""

from collections.abc import Iterator
from dataclasses import replace

from lorafit.config.engine import SAME_FAMILY, TeacherSettings
from lorafit.plan.gpus import GIB
from lorafit.plan.layout import Layout, layout_problems
from lorafit.plan.plan import Plan
from lorafit.plan.weights import base_bytes, stage_products

MOST_SHARE = 1 / 3  # a teacher that takes more of a GPU than this is sharded, if that makes it smaller
MOST_SPARE_ROWS = 4096  # models with one tokenizer pad their tables differently, by some hundreds of rows


def placed_teacher(plan: Plan) -> Plan | None:
    """The plan that the teacher is built from. It follows the student's layout and micro-batches, as they are now.

    Megatron keeps one layout in a process. So a teacher either shares the student's, or fsdp2 shards it over all ranks.
    """
    if plan.teacher is None or plan.settings.teacher is None:
        return None
    teacher = replace(plan.teacher, micro_batch_tokens=plan.micro_batch_tokens, nodes=plan.nodes)
    settings = teacher.settings.model_copy(update={"backend": "fsdp2"})
    sharded = replace(teacher, settings=settings, loader="transformers", layout=Layout(plan.layout.ranks))
    alike = replace(teacher, layout=plan.layout)
    if teacher.settings.backend == "fsdp2" or layout_problems(alike.settings, alike.layout, alike.sizes):
        return sharded
    if plan.settings.teacher.backend == "megatron" or plan.gpu_memory is None:
        return alike
    is_too_large = sum(weight_bytes(alike)) > max(MOST_SHARE * plan.gpu_memory * GIB, sum(weight_bytes(sharded)))
    return sharded if is_too_large else alike


def vocabulary_problems(student: Plan, teacher: Plan) -> Iterator[str]:
    """Compare the sizes in config.json. A run also compares the tokenizers."""
    if student.sizes and teacher.sizes and abs(student.sizes.vocab - teacher.sizes.vocab) > MOST_SPARE_ROWS:
        yield (
            f"{teacher.settings.model.path} has another vocabulary than the student: {teacher.sizes.vocab:,} tokens, "
            f"not {student.sizes.vocab:,}. {SAME_FAMILY}"
        )


def weight_bytes(teacher: Plan) -> tuple[float, float]:
    """What `base_bytes` gives for the fullest stage."""
    if (shape := teacher.sizes) is None:
        return 0, 0
    stages = enumerate(stage_products(teacher, shape))
    return max(base_bytes(teacher, shape, layers, stage) for stage, layers in stages)


def describe_teacher(plan: Plan, stated: TeacherSettings) -> str:
    if teacher := placed_teacher(plan):
        weights = f"{teacher.dtype}, {stated.quantize} base" if stated.quantize else teacher.dtype
        split = "at the student's layout" if teacher.settings.backend == "megatron" else "sharded over all ranks"
        return f"{stated.path} ({weights}), {teacher.settings.backend}" + f", {split}" * (plan.layout.ranks > 1)
    return {
        "server": f"vLLM at {stated.path}, assumed to be running",
        "adapter": f"{stated.path}, an adapter on the same base",
        "model": "the student's own base, with no adapter",
    }[stated.kind]
