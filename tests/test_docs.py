"""Checks the manual against the product: its code runs, its names exist, and its links work."""

import dataclasses
import re
import shlex
import sys

import pytest

import ringrl as package
from ringrl import parts, sb3
from ringrl.cli.arguments import parse_arguments

from runs import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Attributes that only an instance has.
SET_IN_CONSTRUCTOR = {"Learner": {"network", "device"}, "AgentPolicy": {"agent", "network"}}
# These are documented on the agents' pages, or have private members beside the listed ones.
PARTLY_LISTED = {"DQN", "QRDQN", "Rainbow", "SAC", "PPO", "MuZero", "Algorithm", "EnvSpec"}
PARTLY_LISTED |= {"Agent", "AgentPolicy", "AgentTrainer", "Preset", "Schedule"}


def commands_in(page):
    for language, code in CODE.findall(page.read_text()):
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith("ringrl "):
                yield shlex.split(line, comments=True)[1:]


def test_the_tutorial_runs_and_its_agent_learns(ringrl):
    page, script = ROOT / "docs/tutorial.md", []
    for language, code in CODE.findall(page.read_text()):
        if named := re.match(r"# (\w+\.py)\n", code):
            (ringrl.folder / named[1]).write_text(code)
        elif language == "python":
            script.append(code)
    # Random play gets about -170, and good control about -15.
    script.append("assert result['mean_return'] > -70, result")
    script.append("assert actions.tolist() == [policy([17, 5]), policy([25, 5])]")
    script.append("assert actions[0] > actions[1] and run.summary['env_steps'] >= 7_000")
    (ringrl.folder / "tutorial.py").write_text("\n".join(script))
    ringrl.start([sys.executable, "tutorial.py"]).exits()
    for words in commands_in(page):
        ringrl(shlex.join(words)).exits()
    assert (ringrl.folder / "runs/thermostat/report.html").exists()


def test_the_reference_has_every_public_name_and_no_other():
    text = (ROOT / "docs/reference.md").read_text()
    sections = dict(re.findall(r"^### `ringrl\.(.+?)`\n(.*?)(?=^#|\Z)", text, re.DOTALL | re.M))
    assert sections.keys() == {*package.__all__, *(f"sb3.{name}" for name in sb3.__all__)}
    for name in package.__all__:
        kind = getattr(package, name)
        if not isinstance(kind, type) or issubclass(kind, Exception):
            continue
        cells = re.findall(r"^\| (`.*?) \|", sections[name], re.MULTILINE)
        listed = set(re.findall(r"`(\w+)[(`]", " ".join(cells)))
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        members = {field.name for field in fields} | SET_IN_CONSTRUCTOR.get(name, set())
        own = members if fields else members | {*vars(kind)}
        assert listed <= members | {*dir(kind)}, name
        assert name in PARTLY_LISTED or listed >= {m for m in own if m[0] != "_"}, name


def test_the_guide_to_writing_an_agent_has_every_part_and_no_other():
    table = (ROOT / "docs/writing-agents.md").read_text().partition("## Parts")[2]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(parts.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    prose = CODE.sub("", page.read_text())
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", CODE.sub("", target.read_text()), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, link
    source = ROOT / "src/ringrl"
    folders = "|".join(path.name for path in source.iterdir() if (path / "__init__.py").exists())
    for path in re.findall(rf"`((?:{folders}|tests|examples|tools)/[\w/.]*)`", prose):
        assert (ROOT / path).exists() or (source / path).exists(), path
    for words in commands_in(page):
        parse_arguments(words)


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}
