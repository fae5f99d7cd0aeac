"""The build hook that prepares a source tree for an editable install."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RestoreLinks(BuildHookInterface[Any]):
    """Restores the links from `src/ringrl/` to the root's folders.

    An editable install puts `src/` on the path, where type checkers and editors can follow it too.
    The sdist has no links, and some unzip programs turn each link into a text file.
    """

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        for folder in self.build_config.target_config["sources"].keys() - {"src"}:
            link = Path(self.root, "src/ringrl", folder)
            if not link.is_dir():
                link.unlink(missing_ok=True)
                link.symlink_to(f"../../{folder}")
