"""`calls.json`: the calls that callbacks have made to the environments, for a resume to repeat.

"settings" holds the settings that callbacks have changed since `config.toml` was written. Each call
is one line. Its "arguments" are [POSITIONAL, KEYWORDS] in the form of `protocol/plain_data.py`, or
null if they hold code or objects, which are never stored.
"""

import json
from pathlib import Path

from ringrl.core.errors import refuse_newer_format
from ringrl.core.system.files import write_atomically
from ringrl.protocol.adjustments import Adjustments, Call
from ringrl.storage.damage import reading

FORMAT_VERSION = 1
CALLS = "calls.json"


def write_calls(path: Path, adjustments: Adjustments) -> None:
    # Plain arguments are already JSON, and parsing thousands of them again would stall the run.
    calls = ",\n".join(
        f'  {{"version": {call.version}, "method": {json.dumps(call.method)}, '
        f'"arguments": {call.arguments.decode() if call.is_plain else "null"}}}'
        for call in adjustments.calls
    )
    text = (
        f'{{"format_version": {FORMAT_VERSION}, "version": {adjustments.version}, '
        f'"settings": {json.dumps(adjustments.settings)}, '
        f'"forgotten_calls": {adjustments.forgotten_calls}, "calls": [\n{calls}\n]}}\n'
    )
    write_atomically(path, text.encode())


def read_calls(path: Path) -> tuple[Adjustments, list[str]]:
    """Returns the calls that can be repeated, and the method names of the calls that cannot."""
    with reading(path, "Repair it, or delete it to resume without the callbacks' calls."):
        if not path.exists():
            return Adjustments(), []
        stored = json.loads(path.read_bytes())
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION)
        calls, unstored = [], []
        for entry in stored["calls"]:
            method, arguments = str(entry["method"]), entry["arguments"]
            if arguments is None:
                unstored.append(method)
            else:
                text = json.dumps([*arguments], separators=(",", ":"))
                calls.append(Call(int(entry["version"]), method, text.encode()))
                calls[-1].values()  # finds damaged arguments here, and not later in an actor
        version = max([int(stored["version"]), *(call.version for call in calls)])
        settings, forgotten = dict(stored["settings"]), int(stored["forgotten_calls"])
        return Adjustments(version, settings, calls, forgotten), [*dict.fromkeys(unstored)]
