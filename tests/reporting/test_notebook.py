"""The trading example in a real kernel, with the progress bar and the report that it shows."""

import re

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

import ringrl

import warm
from runs import SUPPORT, TESTS

EXAMPLES = TESTS.parent / "examples"
START_WARM = """
import socket, subprocess, sys
sys.path.append({support!r})
import warm
warm._requests, subprocess.Popen = socket.socket(fileno={fd}), warm.Popen
"""


@pytest.mark.extended
def test_the_trading_example_runs_in_a_notebook_that_shows_progress_in_place(tmp_path):
    market, trading = ((EXAMPLES / name).read_text() for name in ("market.py", "trading.py"))
    assert trading.count("\n") < 40
    for old, new in {
        "from market import Market, write_sample_prices": "",
        'write_sample_prices(Path("prices"))': 'write_sample_prices(Path("prices"), range(3))',
        "20_000, 9, 38": "100_000, -1000, 1000",  # so the first evaluation is good enough
        "STEPS_PER_FILE // 10": '600, "eval_episodes": 2, **TINY',
    }.items():
        assert old in trading
        trading = trading.replace(old, new)
    fd = warm.start_template().fileno()
    setup = START_WARM.format(support=str(SUPPORT), fd=fd)
    setup += "TINY = dict(serial=True, accelerate=False, learning_starts=400)\n"
    cells = [nbformat.v4.new_code_cell(source) for source in (setup + market, trading, "run")]
    notebook = nbformat.v4.new_notebook(cells=cells)
    client = NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}})
    client.execute(pass_fds=[fd])

    run = ringrl.open_run(*(tmp_path / "runs").iterdir())
    episodes, evaluations = (pd.DataFrame(run.history(k)) for k in ("episodes", "evaluations"))
    assert run.summary["reached"] == "callback"
    assert len(episodes) == run.summary["episodes"] > 0
    assert episodes.env_steps.is_monotonic_increasing
    assert set(episodes.length) == set(evaluations.length) == {50}
    assert len(evaluations.trades.dropna()) >= 2

    outputs = notebook.cells[1].outputs
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Profit per episode:" in printed
    assert not re.search(r"steps [\d,]+ \(", printed)  # the lines that a log gets
    first, second = (o.data["text/html"] for o in outputs if o.output_type == "display_data")
    for html in (first, second):
        assert html.count('<progress value="1.000">') == html.count("<figure>") == 1
        assert 'class="markers"' in html
    assert f"<dd>{run.summary['env_steps']:,} of " in second
    (report,) = notebook.cells[2].outputs
    assert 'aria-label="trades"' in report.data["text/html"]
