"""The terminal and the working folder of a real launch."""

import os
import pty
import select
import signal

from tests.commands import Launched, checkpoints_of, make_project, read_metrics


def test_a_closed_terminal_saves_and_keeps_the_warnings_though_the_working_folder_has_a_random_py(tiny, tmp_path):
    command = ["sft", make_project(tmp_path, tiny("llama3")), "train.steps=100000", "checkpoint.every=null"]
    command += ["train.epochs=2", "data.skip_bad_rows=true", "--output", tmp_path / "run"]
    (tmp_path / "random.py").write_text("raise SystemExit('the random.py of the working folder')")
    with (tmp_path / "train.jsonl").open("a") as rows:
        rows.write('{"prompt": "no completion"}\n')
    ours, theirs = pty.openpty()

    def has_taken_steps():
        if select.select([ours], [], [], 0)[0]:
            os.read(ours, 1 << 16)  # a full terminal would hold the run up
        return len(read_metrics(tmp_path / "run")) > 1

    with Launched(*command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=os.environ | {"TERM": "xterm"}) as job:
        os.close(theirs)
        job.wait_until(has_taken_steps)
        os.close(ours)
        job.process.send_signal(signal.SIGHUP)
        job.finish(128 + signal.SIGHUP)
    assert checkpoints_of(tmp_path / "run") == [f"step-{len(read_metrics(tmp_path / 'run')):06d}"]
    warnings = (tmp_path / "run/logs/warnings.log").read_text()
    assert "train.epochs has no effect" in warnings and "data.train: " in warnings
