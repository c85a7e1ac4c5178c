"""lorafit works when it is installed away from the checkout: from its wheel, and from a git URL."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import typer

from lorafit.cli.main import app
from lorafit.config.load import shipped
from tests import fork_server, grpo, preloaded
from tests.commands import Launched, adapter_of, invoke, make_project, read_metrics
from tests.server.launch import Server
from tests.tokenizer import save_tiny_tokenizer

ROOT = Path(__file__).parents[2]
VERL = "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=5\n"


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def uv(*words, cwd):
    """With this environment's build backend, so that nothing is downloaded."""
    return run(sys.executable, "-m", "uv", *words, "--no-build-isolation", "--no-cache", cwd=cwd)


def install(source, folder):
    """Into a new environment that borrows this one's dependencies, but not its link to the checkout."""
    venv.create(folder / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "env" / "bin" / "python"
    uv("pip", "install", "--python", python, "--no-deps", "--reinstall", source, cwd=folder)
    assert run(python, "-c", "import lorafit; print(lorafit.__file__)", cwd=folder).startswith(str(packages))
    return python.with_name("lorafit")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, cwd=ROOT)  # by way of the source distribution
    return next(folder.glob("*.whl"))


def test_the_wheel_is_pure_python_and_holds_every_file_of_the_package(wheel):
    files = [*(ROOT / "lorafit").rglob("*"), *(ROOT / "lorafit/recipes").rglob("*")]
    files = [file for file in files if file.is_file() and file.suffix != ".pyc"]
    names = set(zipfile.ZipFile(wheel).namelist())
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {file.relative_to(ROOT).as_posix() for file in files} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)


@pytest.fixture(scope="module")
def installed(wheel, tiny, tmp_path_factory):
    """Runs the wheel's command in a project away from the checkout."""
    lorafit, project = install(wheel, tmp_path_factory.mktemp("installed")), tmp_path_factory.mktemp("project")
    make_project(project, tiny("llama3"))
    (project / "pairs.csv").write_text("prompt,chosen,rejected\n1+1,2,3\n2+2,4,5\n3+3,6,7\n4+4,8,9\n")
    (project / "thumbs.csv").write_text("prompt,completion,label\n1+1,2,up\n2+2,5,down\n3+3,6,up\n4+4,9,down\n")
    (project / "reward.py").write_text(grpo.REWARD)
    save_tiny_tokenizer(shutil.copytree(tiny("qwen3"), project / "teacher"))
    (project / "verl.sh").write_text(VERL)
    # A fork server of that environment does the slow imports once. It finds the tests, and not the checkout's lorafit.
    (beside := tmp_path_factory.mktemp("tests")).joinpath("tests").symlink_to(ROOT / "tests")
    with patch.object(fork_server, "ROOT", beside):
        forks = fork_server.ForkServer.run(lorafit.with_name("python"), "tests.preloaded", preloaded.ENVIRONMENT)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": project, "env": variables} | ({} if preloaded.IS_POSSIBLE else {"command": [lorafit]})

    def start(kind, *words):
        with patch.dict(preloaded._servers, {sys.executable: forks}):
            return kind(*words, **options)

    def run_forked(*words):
        with start(Launched, *words) as launched:
            return launched.finish()

    run(
        lorafit, "sft", "sums.yaml", "train.steps=2", "--nproc=1", "--output=trained", cwd=project
    )  # with no fork server
    assert f"at {lorafit.with_name('python')}" in run_forked("doctor")
    return SimpleNamespace(start=start, run=run_forked, project=project)


SAMPLING = ["rollout.engine=transformers", "rollout.max_new_tokens=8", "grpo.group_size=4"]
TASKS = {
    "sft": [],
    "dpo": ["data.train=pairs.csv"],
    "kto": ["data.train=thumbs.csv"],
    "grpo": [*SAMPLING, "grpo.reward=reward.py:capitals"],
    "distill": [*SAMPLING, "distill.teacher=teacher"],
}


@pytest.mark.parametrize("task", TASKS)
def test_the_installed_wheel_trains_from_another_folder(installed, task):
    installed.run(task, "sums.yaml", *TASKS[task], "train.steps=2", "--nproc=1", f"--output={task}")
    assert [line["step"] for line in read_metrics(installed.project / task)] == [1, 2]
    assert any(tensor.any() for name, tensor in adapter_of(installed.project / task).items() if "lora_B" in name)


def test_the_installed_wheel_chats_as_the_checkout_does(installed):
    words = ["chat", str(installed.project / "trained"), "--prompt=1+1", "--max-tokens=8"]
    answer = invoke(*words).stdout.strip()
    assert answer and answer in installed.run(*words)


# Each has its words, and something that it must print.
OTHERS = {
    "benchmark": (
        "model --only=lorafit --work=long --tokens=64 --layers=1 --rounds=1 --batches=1",
        r"long +lorafit +[1-9]",
    ),
    "eval": ("trained --data=eval.jsonl --nproc=1", r"loss"),
    "export-adapter": ("trained --output=exported", r"exported"),
    "import-config": ("verl.sh", r"group_size: 5"),
    "inspect-data": ("sums.yaml", r"12 "),
    "recipes": ("", r"sft-quickstart"),
    "report": ("trained", r"report\.html"),
    "validate-config": ("sums.yaml", r"valid"),
}


@pytest.mark.parametrize("command", OTHERS)
def test_the_installed_wheel_runs_each_other_command(installed, command):
    words, printed = OTHERS[command]
    assert re.search(printed, installed.run(command, *words.split()))


@pytest.mark.skipif(not find_spec("tinker"), reason="needs the server extra")
def test_the_installed_wheel_serves(installed):
    with installed.start(Server, "model", "served", "rollout.engine=transformers", "--nproc=1") as server:
        assert server.http().get("get_server_capabilities").json()["supported_models"][0]["model_name"] == "model"
        server.process.terminate()
        server.finish(128 + signal.SIGTERM)


def test_no_command_is_left_out():
    assert {*TASKS, *OTHERS, "chat", "doctor", "server"} == set(typer.main.get_command(app).commands)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is not a git repository")
def test_a_git_url_installs_the_command_with_its_recipes(tmp_path):
    lorafit = install(f"lorafit @ git+{ROOT.as_uri()}", tmp_path)
    run(lorafit, "recipes", "sft-quickstart", cwd=tmp_path)
    shape = ROOT / "tests" / "shapes" / "SmolLM2-135M"
    assert "valid" in run(lorafit, "validate-config", "sft-quickstart.yaml", f"model.path={shape}", cwd=tmp_path)


def test_the_dockerfile_names_only_what_exists_and_is_pinned():
    text, pins = (ROOT / "Dockerfile").read_text(), (ROOT / "constraints.txt").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    packages = [re.match(r"[\w-]+", line)[0] for extra in re.findall(r"--extra (\w+)", text) for line in extras[extra]]
    assert "vllm" in packages
    assert [name for name in ("uv", *packages) if f"\n{name}==" not in pins] == []
    assert all((ROOT / name).exists() for line in re.findall(r"(?m)^COPY (.*)", text) for name in line.split()[:-1])
    assert re.search(r"FROM nvidia/cuda:(\d+\.\d+)", text)[1] == re.search(r"\ncuda-toolkit==(\d+\.\d+)", pins)[1]
    assert re.search(r"lorafit grpo (\S+)", text)[1] in shipped()
