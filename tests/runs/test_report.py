"""`lorafit report`, and the page as a browser builds it."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from lorafit.runs.report import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, make_chart, read_run
from tests.commands import invoke

HOSTILE = '\n</pre><script>document.title="ran"</script><img src=x onerror="document.title=\'ran\'"> {{ 7*7 }} &amp;'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def runs(tmp_path):
    sft, grpo = tmp_path / "a/run", tmp_path / "<b>/run"
    line = {"tokens_per_s": 9.0, "step_s": 2.0, "entropy": None}
    write_lines(
        sft / "metrics.jsonl", [line | {"step": 1, "loss": 3.0}, line | {"step": 2, "loss": 1.0, "eval_s": 1.0}]
    )
    write_lines(
        grpo / "metrics.jsonl", [line | {"step": 1, "loss": 0.0, "reward": 0.5, "sample_s": 1.0, "train_s": 0.75}]
    )
    rollouts = [
        {"step": 1, "prompt": "P", "completion": f"C{reward}", "reward": reward} for reward in [*range(12), None]
    ]
    write_lines(grpo / "rollouts/step-000001.jsonl", rollouts)
    write_lines(
        grpo / "rollouts/step-000002.jsonl", [{"step": 2, "prompt": HOSTILE, "completion": HOSTILE, "reward": 99}]
    )
    for run, rank in ((sft, 4), (grpo, 8)):
        (run / "config.yaml").write_text(f"lora: {{rank: {rank}, alpha: 32}}\noutput_dir: '{run}'")
    return sft, grpo


class Page(HTMLParser):
    """The tags of a page, and the text inside each class of element."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self._class = set(), {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._class = dict(attributes).get("class", self._class)

    def handle_endtag(self, tag):
        self._class = None

    def handle_data(self, data):
        self.texts.setdefault(self._class, []).append(data)


def test_time_by_phase_adds_up_to_the_run(runs):
    assert read_run(runs[0], "").seconds_by_phase == {"train": 4.0, "eval": 1.0}
    assert read_run(runs[1], "").seconds_by_phase == {"sample": 1.0, "train": 0.75, "other": 0.25}


def test_the_page_has_each_runs_curves_the_differences_and_the_extreme_rollouts(runs, tmp_path):
    assert invoke("report", *runs, "--output", tmp_path / "both.html").exit_code == 0
    html = (tmp_path / "both.html").read_text()
    figures = {
        re.search("<figcaption>(\\w+)", figure)[1]: figure.count("<polyline") for figure in html.split("<figure>")[1:]
    }
    assert (figures["loss"], figures["reward"]) == (2, 1) and "entropy" not in figures
    differences = html.partition("Config differences")[2].partition("<details>")[0]
    assert "lora.rank" in differences and "lora.alpha" not in differences and "output_dir" not in differences
    assert Page(html).texts["completion"] == [HOSTILE, *(f"C{reward}" for reward in (11, 10, 9, 8, 0, 1, 2, 3, 4))]
    assert not Page(html).tags & {"script", "img", "link"} and "<b>/run" not in html


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_model_text_stays_text(runs, tmp_path):
    invoke("report", runs[1])
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    command = [CHROMIUM, "--headless", "--disable-gpu", *quiet, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    built = subprocess.run([*command, (runs[1] / "report.html").as_uri()], capture_output=True, text=True, timeout=120)
    page = Page(built.stdout)
    assert "<title>lorafit: run</title>" in built.stdout, built.stderr
    assert page.texts["prompt"][0] == page.texts["completion"][0] == HOSTILE
    assert "polyline" in page.tags and not page.tags & {"script", "img"}


def test_a_run_that_is_still_writing_and_one_that_is_damaged(runs):
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert read_run(runs[0], "").steps == 2
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write("\n")
    result = invoke("report", runs[0])
    assert result.exit_code == 2 and "metrics.jsonl, line 3" in result.stderr


def test_a_wrong_run_or_output_is_refused(runs, tmp_path):
    assert "has no metrics.jsonl" in invoke("report", tmp_path).stderr
    assert invoke("report", runs[0], "--output", runs[0] / "metrics.jsonl").exit_code == 2
    assert read_run(runs[0], "").steps == 2


@pytest.mark.parametrize("values", [[0.0], [5e-4] * 3, [-3.0, 1e9], [1e-12, 2e-12], [float(n) for n in range(10_000)]])
def test_any_curve_fits_its_frame(values):
    chart = make_chart("loss", {0: list(enumerate(values, 1))})
    points = chart.lines[0]
    assert len(points) <= MAX_POINTS and all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)
    assert (points[0][1] > points[-1][1]) == (values[0] < values[-1])
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) >= 2
