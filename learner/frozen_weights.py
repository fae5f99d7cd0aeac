"""Keeps frozen weights out of snapshots and checkpoints, which refer to one file of them instead.

A tensor is left out only while its content is that of a tensor in the file. That covers a target
network's copy too, and a weight that changes after all is saved like any other.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ringrl.core.errors import RefusedError
from ringrl.core.networks import fingerprint
from ringrl.core.system.files import WriteError
from ringrl.storage.damage import set_aside
from ringrl.storage.frozen_file import digest_of, find_frozen, kind_of, read_frozen, write_frozen
from ringrl.storage.model_file import FlatState


class FrozenWeights:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.of_network: list[Tensor] = []
        """The acting network's frozen weights. The file is written from them if it is missing."""
        self._stored: Collection[str] | None = None
        """The digests in the file, once it has been verified."""
        self._seen: set[str] = set()
        self._matches: dict[str, tuple[str, list[int]]] = {}
        """The digest and the fingerprint of each of the state's tensors that the file holds."""

    def find(self, digests: Collection[str]) -> dict[str, Tensor]:
        return find_frozen(self._path, digests, self.of_network)

    def check_file(self) -> None:
        """Has the file verified, and if need be written again, before it is next relied on."""
        self._stored = None

    def leave_out(self, state: FlatState) -> FlatState:
        if self._stored is None:
            self._stored, self._seen, self._matches = self._provide_file(), set(), {}
        if not self._stored:
            return state
        kinds = {digest.partition("#")[0] for digest in self._stored}
        for name, tensor in state.tensors.items():
            if name in self._matches and self._matches[name][1] != fingerprint(tensor).tolist():
                del self._matches[name]
            elif name not in self._seen and name not in state.trained and kind_of(tensor) in kinds:
                self._seen.add(name)
                if (digest := digest_of(tensor)) in self._stored:
                    self._matches[name] = digest, fingerprint(tensor).tolist()
        frozen = {
            name: digest
            for name, (digest, _) in self._matches.items()
            if name in state.tensors and digest.startswith(f"{kind_of(state.tensors[name])}#")
        }
        rest = {name: tensor for name, tensor in state.tensors.items() if name not in frozen}
        return replace(state, tensors=rest, frozen=frozen)

    def _provide_file(self) -> Collection[str]:
        try:
            return set(read_frozen(self._path))
        except RefusedError:
            if not self.of_network:
                return ()
        try:
            if self._path.exists():
                set_aside(self._path)
            write_frozen(self._path, self.of_network)
        except WriteError:  # The state is then saved whole, and a checkpoint reports a full disk.
            return ()
        return set(map(digest_of, self.of_network))


def bytes_beside(frozen: Iterable[Tensor], state: Iterable[Tensor]) -> int:
    """Returns the size of a state's tensors, without those that equal a frozen weight."""
    digests = set(map(digest_of, frozen))
    return sum(x.nbytes for x in state if not digests or digest_of(x) not in digests)
