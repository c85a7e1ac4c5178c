"""Saved states: downloads, a killed server, a signal, and a client that vanishes."""

import json
import os
import re
import signal

import httpx
import pytest
import tinker
from safetensors.torch import load_file
from tinker_cookbook import weights

from tests.commands import invoke, write_sums
from tests.reference import TOLERANCE
from tests.server.conftest import SMALL
from tests.server.data import scores, sft_data, train
from tests.server.launch import Server
from tests.server.test_clients import ADAM_JSON, Raw
from tests.server.test_sampling import prompt_logprobs


def tensors(folder):
    return {name: each.tolist() for name, each in load_file(folder / "adapter_model.safetensors").items()}


def test_a_state_is_an_ordinary_checkpoint_and_the_cookbook_downloads_it(service, server, tmp_path):
    client = service.create_lora_training_client(server.model, rank=4).result()
    train(client)
    path = client.save_state("step-2").result().path
    weights.download(tinker_path=path, output_dir=str(tmp_path / "downloaded"))
    write_sums(tmp_path / "rows.jsonl", 4, seed=0)
    commands = [
        ("export-adapter", "--output", tmp_path / "exported"),
        ("chat", "--prompt=1+1", "--max-tokens=4"),
        ("eval", "--data", tmp_path / "rows.jsonl", "--nproc=1"),
    ]
    for command, *words in commands:
        done = invoke(command, server.folder(path), *words)
        assert done.exit_code == 0, done.output
    assert tensors(tmp_path / "downloaded") == tensors(tmp_path / "exported")


def test_checkpoints_are_listed_replaced_only_on_request_and_deleted(service, server):
    client = service.create_lora_training_client(server.model, rank=2, user_metadata={"a": "b"}).result()
    rest, path = tinker.RestClient(), client.save_state("one", ttl_seconds=3600, user_metadata={"c": "d"}).result().path
    sampler = service.create_sampling_client(path).result()
    before = prompt_logprobs(sampler)
    [listed] = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (listed.tinker_path, listed.user_metadata, listed.expires_at > listed.time) == (path, {"c": "d"}, True)
    assert rest.get_training_run_by_tinker_path(path).result().user_metadata == {"a": "b"}
    assert rest.get_weights_info_by_tinker_path(path).result().lora_rank == 2
    assert rest.list_training_runs(limit=1).result().training_runs[0].last_checkpoint == listed
    train(client)
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        client.save_state("one").result()
    client.save_state("one", overwrite=True).result()
    assert rest.list_user_checkpoints(limit=1).result().checkpoints[0].expires_at is None
    with pytest.raises(tinker.RequestFailedError, match="overwritten"):
        prompt_logprobs(sampler)
    assert prompt_logprobs(service.create_sampling_client(path).result()) != before
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert not list(server.folder(path).parent.iterdir())


def test_a_link_works_without_the_key_and_only_as_it_was_signed(service, server):
    client = service.create_lora_training_client(server.model, rank=2).result()
    path = client.save_weights_external("plain").result().path
    url = tinker.RestClient().get_external_weights_urls(path).result().urls["adapter_config.json"]
    assert httpx.get(url).json()["r"] == 2
    for changed in (url[:-1], url.replace("expires=", "expires=1"), url.replace("adapter_config.json", "README.md")):
        assert httpx.get(changed).status_code == 403


def test_states_outlive_a_kill_and_a_signal_and_a_silent_client_saves_what_is_open(model, tmp_path):
    with Server(model, tmp_path, *SMALL, "--nproc=1") as killed, killed.as_default():
        with tinker.ServiceClient() as service:
            client = service.create_lora_training_client(killed.model, rank=4).result()
            train(client)
            state, brief = (client.save_state(*each).result().path for each in [("kept",), ("brief", 1)])
            sampler_path = client.save_weights_for_sampler("kept").result().path
            sampled = prompt_logprobs(service.create_sampling_client(sampler_path).result())
            expected = train(client, [2, 3]) + scores(client)
        killed.process.kill()
        killed.finish(-signal.SIGKILL)
    (scratch := killed.folder(state).with_name(".kept.lorafit-partial")).mkdir()
    killed.folder(state).rename(scratch / "old")  # as a kill in the middle of an overwrite leaves it

    brief_lives = ["server.session_seconds=4", "server.result_seconds=2", "server.link_seconds=1"]
    key = "tml-a-key-of-my-own"
    again = Server(
        model,
        tmp_path,
        *SMALL,
        *brief_lives,
        "parallel.tensor=2",
        "--nproc=2",
        env=os.environ | {"LORAFIT_API_KEY": key},
    )
    with again:
        assert key not in again.output
        again.key = again.variables["TINKER_API_KEY"] = key
        silent = Raw(again)
        silent.forward_backward(1, sft_data()).raise_for_status()
        step = silent.send("optim_step", 2, **ADAM_JSON)
        silent.result(silent.send("save_weights_external", 3, path="a"))
        links = silent.http.get(
            f"training_runs/{silent.id}/checkpoints/external_weights/a/external_weights_urls"
        ).json()
        again.wait_until(lambda: f"Saved tinker://{silent.id}/weights/autosave-000001" in again.output)
        assert "expired" in silent.result(step)["error"]
        assert httpx.get(links["urls"]["adapter_config.json"]).status_code == 403
        assert not again.folder(brief).exists()

        with again.as_default():
            service = tinker.ServiceClient()
            found = prompt_logprobs(service.create_sampling_client(sampler_path).result())
            assert found[1:] == pytest.approx(sampled[1:], abs=TOLERANCE)
            client = service.create_training_client_from_state_with_optimizer(state).result()
            assert train(client, [2, 3]) + scores(client) == pytest.approx(expected, abs=TOLERANCE)
            client.forward_backward(sft_data(), "cross_entropy").result()
            again.process.terminate()
            output = again.finish(128 + signal.SIGTERM)
            service.holder.close()
    saved = again.folder(re.findall(r"Saved (\S+)", output)[-1])
    assert (saved.parent.parent.name, json.loads((saved / "checkpoint.json").read_text())["step"]) == (
        client.model_id,
        4,
    )
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["server.max_rnak=8"], "max_rank"),
        (["lora.rank=8"], "each client's to choose"),
        (["rollout.temperature=0.5"], "rollout.temperature"),
        (["max_length"], "KEY=VALUE"),
        (["--port={port}"], "cannot listen"),
        (["--port=0", "--output={store}"], "another run is using"),
    ],
)
def test_a_wrong_command_is_refused_before_the_model_loads(server, words, named, tmp_path):
    words = [word.format(port=httpx.URL(server.url).port, store=server.store) for word in words]
    done = invoke("server", server.model, "rollout.engine=transformers", f"--output={tmp_path}", "--nproc=1", *words)
    assert (done.exit_code, named in done.output) == (2, True), done.output
