"""A `vllm serve` that lorafit starts, and that cannot outlive this process."""

import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from lorafit.processes import Child
from lorafit.runs.files import open_log

# These give a rank its place in the job, which vLLM would take for its own.
RANK_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
ERROR_LINE = re.compile(r"^(?!.*\b(?:WARNING|INFO)\b).*?((?:\b\w*(?:Error|Exception)|: error): .*)", re.MULTILINE)
PLUGIN_FOLDER = Path(__file__).with_name("plugin")


class VllmProcess:
    def __init__(self, executable: str, model: Path, options: dict[str, Any], variables: dict[str, str], log: Path):
        self.log = log
        command = [executable, "serve", str(model), *command_line(options)]
        environment = {name: value for name, value in os.environ.items() if not RANK_VARIABLES.fullmatch(name)}
        for name, folder in {"PATH": Path(executable).parent, "PYTHONPATH": PLUGIN_FOLDER}.items():
            environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
        environment["PYTHONSAFEPATH"] = "1"  # or its children would import a random.py of the working folder
        with open_log(log) as output:  # it may quote prompts
            self._log_start = output.tell()  # an earlier start of this run wrote what is before
            self.child = Child.run(command, output, environment | variables)

    def exits_within(self, seconds: float) -> bool:
        return self.child.exit_code(seconds) is not None

    def first_error(self) -> str:
        text, code = self.log.read_bytes()[self._log_start :].decode(errors="replace"), self.child.exit_code()
        if found := ERROR_LINE.search(text):
            line = found[1].removeprefix(": ")
        else:
            line = text.strip().rpartition("\n")[2] if code is None else f"Exit status {code}"
        return f"{line[:1000]} (from its log, {self.log})"

    def close(self) -> None:
        self.child.end()


def command_line(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
    return words


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        return listener.getsockname()[1]
