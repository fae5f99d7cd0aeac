"""The part of a run's flags that goes into a policy's file, which is made to be handed around.

Numbers are kept. Text may be a path of this machine or a secret, so it is kept only where it names
the task or the agent. A new flag that holds text is therefore left out until it is listed here.
"""

from typing import Any

from ringrl.core.config import RANDOM, Flags
from ringrl.core.user_code import pickled_arguments, privacy
from ringrl.core.user_code.moved_code import without_folder

WITHHELD = "<withheld>"
"""This stands in for an environment's argument that holds text, unless `--show-kwarg` names it."""

_KEPT_TEXT = ("env", "eval_env", "wrapper", "algo", "set", "show_kwarg", "versions")
_KWARGS = ("env_kwargs", "eval_env_kwargs")


def portable_flags(flags: Flags) -> Flags:
    kept = {key: value for key, value in flags.items() if not _has_text(value)}
    kept |= {key: _without_folders(flags[key]) for key in _KEPT_TEXT if key in flags}
    if flags.get("eval_opponent"):  # Any other opponent is a path or code.
        kept["eval_opponent"] = RANDOM
    shown = flags.get("show_kwarg", ())
    for key in filter(flags.get, _KWARGS):
        kept[key] = {
            name: WITHHELD if name not in shown and _is_private(value) else value
            for name, value in flags[key].items()
        }
    # A registration that is stored whole names code to import. Any other entry is a checksum.
    kept["script_state"] = {
        name: WITHHELD if str(stored).startswith("{") else stored
        for name, stored in flags.get("script_state", {}).items()
    }
    return kept


def _has_text(value: object) -> bool:
    return any(privacy.texts_in(value, depth=64))


def _is_private(argument: object) -> bool:
    return _has_text(argument) and not pickled_arguments.is_reference(argument)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return without_folder(value) if isinstance(value, str) else value
