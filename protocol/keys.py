"""A run's CURVE keys. `actor.key` lets its holder add rows to the run and read its weights."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import zmq
from zmq.utils import z85

from ringrl.core.errors import RefusedError, refuse_newer_format
from ringrl.core.system.files import draft_of

FORMAT_VERSION = 1
ACTOR_KEY, GATEWAY_KEY = "actor.key", ".gateway.key"


@dataclass(frozen=True)
class Key:
    """One side's secret key, and the other side's public key."""

    secret: str
    peer: str

    @classmethod
    def parse(cls, text: str, source: object) -> Self:
        try:
            values = json.loads(text)
            refuse_newer_format(source, values["format_version"], FORMAT_VERSION)
            if all(len(z85.decode(values[name])) == 32 for name in ("secret", "peer")):
                return cls(values["secret"], values["peer"])
        except (ValueError, TypeError, LookupError):
            pass
        raise RefusedError(
            f"{source} is not a ringrl key. Copy {ACTOR_KEY} from the run's folder again."
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.expanduser().read_text("utf-8-sig", "replace"), path)
        except OSError as error:
            raise RefusedError(
                f"Cannot read {path}: {error.strerror}. A run with --listen writes {ACTOR_KEY} in "
                "its folder."
            ) from None

    def __str__(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self))

    def __repr__(self) -> str:
        return "Key(...)"


def new_keys() -> tuple[Key, Key]:
    """Returns a new key for the gateway, and the matching key for the actors."""
    (gateway_public, gateway), (actor_public, actor) = (
        [half.decode() for half in zmq.curve_keypair()] for _ in range(2)
    )
    return Key(gateway, actor_public), Key(actor, gateway_public)


def provide_keys(run_dir: Path) -> None:
    """Writes the run's keys. A resumed run keeps its old ones, so that copies still work."""
    paths = [run_dir / GATEWAY_KEY, run_dir / ACTOR_KEY]
    if all(map(Path.exists, paths)):
        for path in paths:
            path.chmod(0o600)  # the folder may have been copied
        return
    paths[1].unlink(missing_ok=True)
    for path, key in zip(paths, new_keys(), strict=True):
        (draft := draft_of(path)).unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:  # noqa: PTH123
            print(key, file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
