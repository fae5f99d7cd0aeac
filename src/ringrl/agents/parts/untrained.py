"""Finds parameters that a loss uses, but that no optimizer would train and no checkpoint hold."""

from collections.abc import Iterable

from torch import Tensor, nn

from ringrl.core.errors import RefusedError

_EXEMPT = "ringrl.exempt"


def exempt(result: Tensor) -> Tensor:
    """Marks a tensor so that the parameters which produced it are not checked."""
    if result.grad_fn is not None:
        result.grad_fn.metadata[_EXEMPT] = True  # type: ignore[index]
    return result


def refuse_untrained_parameters(loss: Tensor, held: Iterable[nn.Parameter], agent: str) -> None:
    known, seen, waiting = set(held), set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen or _EXEMPT in node.metadata:  # type: ignore[operator]
            continue
        seen.add(node)
        waiting += (earlier for earlier, _ in node.next_functions)
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and leaf not in known:
            raise RefusedError(
                f"The loss of {agent} uses a parameter of the shape {list(leaf.shape)}, which "
                "would never be trained. Return its module from make_extras(self, env), and call "
                "it as step.modules. If it is meant to stay fixed, call requires_grad_(False)."
            )
