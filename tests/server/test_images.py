"""Image chunks against transformers, on a server whose sampler works beside its trainer."""

import io
from base64 import b64encode
from dataclasses import replace

import openai
import pytest
import tinker
import torch
from transformers import AutoModelForImageTextToText

from tests.reference import TOLERANCE
from tests.server.conftest import SMALL
from tests.server.data import ADAM, logprobs_of
from tests.server.launch import Server
from tests.vision import chat, noise, save_tiny_vlm, their_inputs


def test_an_image_is_trained_on_scored_and_sampled_from(tmp_path):
    folder, picture, file = save_tiny_vlm(tmp_path / "model", "qwen3_vl"), noise(64, 96), io.BytesIO()
    picture.save(file, "PNG")
    theirs = AutoModelForImageTextToText.from_pretrained(folder)
    inputs = their_inputs(folder, chat([picture, "What is it?"]), add_generation_prompt=True)
    tokens = inputs["input_ids"][0].tolist()
    expected = theirs(**inputs).logits[0].log_softmax(-1).detach()
    start, count = tokens.index(theirs.config.image_token_id), tokens.count(theirs.config.image_token_id)

    def prompt(expected_tokens):
        image = tinker.types.ImageChunk(data=file.getvalue(), format="png", expected_tokens=expected_tokens)
        before, after = (tinker.EncodedTextChunk(tokens=each) for each in (tokens[:start], tokens[start + count :]))
        return tinker.ModelInput(chunks=[before, image, after])

    server = Server(folder, tmp_path / "store", *SMALL, "rollout.colocate=false", "--nproc=1")
    with server, server.as_default(), tinker.ServiceClient() as service:
        greedy, sampler = (
            tinker.SamplingParams(max_tokens=1, temperature=0),
            service.create_sampling_client(base_model=server.model).result(),
        )
        response = sampler.sample(prompt(count), 1, greedy, include_prompt_logprobs=True).result()
        assert response.sequences[0].logprobs == pytest.approx([expected[-1].max().item()], abs=TOLERANCE)
        assert response.prompt_logprobs[-1] == pytest.approx(expected[-2, tokens[-1]].item(), abs=TOLERANCE)

        client = service.create_lora_training_client(server.model, rank=2).result()
        datum = tinker.Datum(prompt(count), {"target_tokens": [5] * len(tokens), "weights": [1.0] * len(tokens)})
        before = client.forward_backward([datum], "cross_entropy").result()
        torch.testing.assert_close(logprobs_of(before), [expected[:, 5]], atol=TOLERANCE, rtol=0)
        client.optim_step(ADAM)
        assert client.forward([datum], "cross_entropy").result().metrics["loss:sum"] < before.metrics["loss:sum"]
        with pytest.raises(tinker.RequestFailedError, match=f"has {count} tokens here"):
            client.forward([replace(datum, model_input=prompt(count + 1))], "cross_entropy").result()

        url = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
        chats = openai.OpenAI(base_url=f"{server.url}/oai/api/v1", api_key=server.key).chat.completions
        answer = chats.create(model=server.model, messages=[{"role": "user", "content": content}], max_tokens=1)
        assert answer.usage.prompt_tokens == len(tokens)
