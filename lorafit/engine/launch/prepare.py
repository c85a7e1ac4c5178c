"""From a command line to a plan, with every problem on the way reported together.

It imports torch only for a model whose family has no specs.
"""

from dataclasses import replace

from lorafit.config.defaults import choose_length, default_lr
from lorafit.config.load import Draft
from lorafit.config.model import ModelConfig
from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.models.files import NO_CONTEXT_LIMIT, context_length, read_config
from lorafit.plan.gpus import find_gpus
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan
from lorafit.plan.survey import Survey

SHORT_ROW = 256  # tokens


def checked_plan(
    draft: Draft,
    ranks: int | None,
    gpu_memory: float | None = None,
    check_memory: bool = True,
    *,
    gpu: str | None = None,
    nodes: int = 1,
) -> Plan:
    draft = replace(draft, config=_with_assumed_length(draft.config))
    try:
        # An estimate made with defaults in place of faulty keys would be of another run.
        plan = make_plan(
            draft.config,
            ranks,
            gpu_memory,
            check_memory and not draft.faulty_keys,
            gpu=gpu,
            nodes=nodes,
            surveyor=_survey,
        )
    except InputError as error:
        raise InputError(*draft.with_problems(error.problems).problems) from None
    config = draft.checked().model_copy(update={"backend": plan.config.backend})
    if config.optimizer.lr is None:
        family, hidden = (plan.sizes.family, plan.sizes.hidden) if plan.sizes else (None, None)
        lr = default_lr(config.task, family, hidden)
        config = config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"lr": lr})})
    return replace(plan, config=config, warnings=(*config.warnings(), *plan.warnings))


def _with_assumed_length(config: Config) -> Config:
    """Until the rows are read, an unstated length is the one that short rows would get."""
    if config.data.states("max_length"):
        return config
    try:
        context = context_length(read_config(config.model.path, config.model.revision))
    except InputError:  # the plan reports it, with the other problems
        context = NO_CONTEXT_LIMIT
    length = choose_length(config, SHORT_ROW, context).value
    return config.model_copy(update={"data": config.data.assuming(max_length=length)})


def _survey(model: ModelConfig) -> Survey:
    from lorafit.backends.build import survey_model

    return survey_model(model)


def ranks_here(draft: Draft, nproc: int | None, nodes: int, is_elsewhere: bool = False) -> tuple[Draft, int | None]:
    """The job's ranks, or None to leave them to the plan; the draft gains a problem if this node lacks the GPUs."""
    gpus, for_vllm = 0 if is_elsewhere else len(find_gpus()), draft.config.rollout.own_gpus
    if nproc and gpus and nproc > gpus:
        draft = draft.with_problems([f"--nproc: each rank needs a GPU, and this node shows {gpus}; use at most that"])
    if nproc is None and nodes > 1 and not is_elsewhere:
        nproc = max(gpus - for_vllm, 1)
    return draft, nproc and nproc * nodes
