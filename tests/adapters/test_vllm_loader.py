"""vLLM's own loader uses every tensor of each family's export, and gets the trained update from it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from lorafit.adapters.peft import write_adapter
from lorafit.adapters.peft_config import ExportLayout, expert_blocks, exported_projections, serving_rank
from lorafit.adapters.resolve import adapter_spec
from lorafit.backends.build import model_projections
from lorafit.config.engine import LoraConfig
from lorafit.models.files import read_config
from tests.adapters.test_peft import FAMILIES, FORMS
from tests.published import PUBLISHED, save_published
from tests.reference import random_adapter


def trained_updates(spec, tensors):
    def update(projection):
        if site := spec.sites.get(projection.module):
            return site.scale * tensors[site.b_name] @ tensors[site.a_name]
        return torch.zeros(projection.out_features, projection.in_features)

    updates = {module: update(site.projection) for module, site in spec.sites.items() if not site.projection.is_expert}
    for block, experts in expert_blocks(exported_projections(spec)).items():
        gate, up, down = (torch.stack([update(each) for each in same]) for same in zip(*experts, strict=True))
        updates[block] = [torch.stack([gate, up], dim=2 if experts[0][0].interleaved else 1).flatten(1, 2), down]
    return updates


@pytest.mark.vllm
def test_every_family_in_every_form(tiny, tmp_path, vllm):
    cases, expected = {}, {}
    for family in (*FAMILIES, *PUBLISHED):
        base = save_published(tmp_path / family, family) if family in PUBLISHED else tiny(family)
        config, projections = read_config(str(base)), model_projections(base, trust_remote_code=False)[0]
        experts, form = next(iter(expert_blocks(projections).values()), []), ExportLayout.of(config, "vllm")
        for name, lora in FORMS.items() if experts else [("plain", {})]:
            spec, folder = adapter_spec(LoraConfig(rank=4, **lora), projections), tmp_path / f"{family}-{name}"
            tensors = random_adapter(spec)
            write_adapter(folder, spec, tensors.items(), base_model="tiny", form=form)
            expected[folder] = trained_updates(spec, tensors)
            cases[str(folder)] = {
                "architecture": config["architectures"][0],
                "rank": serving_rank(spec, form),
                "modules": [module for module in expected[folder] if module in spec.sites],
                "blocks": [block for block in expected[folder] if block not in spec.sites],
                "count": len(experts),
                "leaves": [each.leaf for each in experts[0]] if experts else ["gate_proj", "up_proj", "down_proj"],
            }
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    command = [Path(vllm).with_name("python"), Path(__file__).with_name("vllm_loader.py"), tmp_path / "cases.json"]
    subprocess.run(command, check=True, env=os.environ | {"VLLM_TARGET_DEVICE": "cpu"})
    torch.testing.assert_close({folder: torch.load(folder / "updates.pt") for folder in expected}, expected)
