"""The verbs that let many adapters share an engine: offloading, Adam's settings, and a pass's own log-probs."""

import pytest
import torch

from lorafit import InputError
from tests.engine.test_engine import plan_of, weighted
from tests.engines import open_engine


@pytest.mark.parametrize("parallel", [{}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_an_adapter_comes_back_from_disk_in_the_middle_of_a_step(two_ranks, tiny, tmp_path, parallel):
    data, folder = [weighted(seed)[1] for seed in range(2)], tmp_path / "offloaded"

    def trained(adapter, pause):
        for _ in range(2):
            for batch in data:
                expected = adapter.logprobs(batch)
                kept = adapter.forward_backward(batch, keep_logprobs=True).logprobs
                torch.testing.assert_close(kept, expected)
                pause(adapter)
            step = adapter.step(1e-2)
            pause(adapter)
        return step.loss, step.grad_norm, adapter.steps, torch.cat(adapter.logprobs(data[0])).tolist()

    def offload(adapter):
        adapter.offload(folder)
        assert len(list(folder.iterdir())) == 2

    with open_engine(two_ranks, plan_of(tiny("qwen3"), tmp_path, nproc=2, parallel=parallel)) as engine:
        assert trained(engine.adapter(rank=4), offload) == trained(engine.adapter(rank=4), lambda _: None)
        with engine.adapter(rank=4) as adapter:
            adapter.offload(folder)
        engine.base.logprobs(data[0])  # closing does not wait for the ranks
        assert not list(folder.iterdir())


def test_adam_takes_new_settings_and_starts_again(world, tiny, tmp_path):
    data, settings = weighted(0)[1], {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.5}

    def stepped(adapter):
        for _ in range(2):
            result = adapter.forward_backward(data)
            adapter.step(1e-2)
        with pytest.raises(InputError, match="keep_logprobs"):
            _ = result.logprobs
        return torch.cat(adapter.logprobs(data)).tolist()

    with open_engine(world, plan_of(tiny("qwen3"), tmp_path)) as engine:
        changed = engine.adapter(rank=4)
        changed.set_optimizer(**settings)
        assert (
            stepped(changed) == stepped(engine.adapter(rank=4, optimizer=settings)) != stepped(engine.adapter(rank=4))
        )
        fresh = engine.adapter(from_adapter=changed.export(tmp_path / "weights"), optimizer=settings)
        changed.reset_optimizer()
        assert stepped(changed) == stepped(fresh)
        with pytest.raises(InputError, match=r"optimizer\.eps"):
            changed.set_optimizer(eps=0)
