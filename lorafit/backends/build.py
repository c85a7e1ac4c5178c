"""The entry points to both backends. Each takes seconds to import, so it is imported only when it is used."""

from pathlib import Path

from lorafit.adapters.spec import Projection
from lorafit.backends.kernel_check import choose_kernels
from lorafit.backends.trainer import Trainer
from lorafit.config.engine import ModelConfig
from lorafit.models.storage import Table
from lorafit.models.weights import Mxfp4Tensor, Weights, base_tensors
from lorafit.plan.plan import Plan
from lorafit.plan.planner import Survey
from lorafit.world import World


def build_trainer(plan: Plan, world: World, weights: Weights | None = None) -> Trainer:
    """Check a GPU's kernels, then load the base: from `weights` if given, and from `model.path` if not."""
    kernels = choose_kernels(plan, world) if world.device.type == "cuda" else {}
    trainer = load_base(plan, world, weights)
    trainer.kernels = kernels
    return trainer


def load_base(plan: Plan, world: World, weights: Weights | None) -> Trainer:
    if plan.settings.backend == "fsdp2":
        from lorafit.backends.fsdp2.trainer import FSDP2Trainer

        return FSDP2Trainer(plan, world, weights)
    from lorafit.backends.megatron.trainer import MegatronTrainer

    if plan.loader == "bridge":
        from lorafit.backends.megatron.bridge import through_bridge

        plan, weights = through_bridge(plan, weights)
    return MegatronTrainer(plan, world, weights)


def model_projections(
    folder: Path, trust_remote_code: bool, rows: int = 0
) -> tuple[list[Projection], tuple[Table, ...]]:
    """List the projections and tables of a model of any family, without reading a weight."""
    from lorafit.backends.fsdp2 import model

    return model.model_projections(folder, trust_remote_code, rows)


def nf4_projections(model: ModelConfig, folder: Path) -> list[Projection]:
    """List the projections that training keeps in NF4. MXFP4 experts stay as they are published."""
    dense = model.quantize == "nf4"
    experts = model.quantize_experts and not any(isinstance(each, Mxfp4Tensor) for _, each in base_tensors(folder))
    projections = model_projections(folder, model.trust_remote_code)[0] if dense or experts else []
    return [each for each in projections if (experts if each.is_expert else dense)]


def survey_model(model: ModelConfig) -> Survey:
    """Describe a model of any family before its weights are downloaded."""
    from lorafit.backends.fsdp2.model import survey

    return survey(model)
