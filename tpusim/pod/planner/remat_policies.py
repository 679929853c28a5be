"""Which of a block's activations are kept in HBM, offloaded to the host, or computed again.

The names are those of the tensors in MaxText's custom remat policy.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error, suggest

INPUT = "decoder_layer_input"
ELEMENTWISE = "elementwise"  # the products' other inputs, such as the results of norms
_QKV = ("query_proj", "key_proj", "value_proj")
ACTIVATIONS = (INPUT, *_QKV, "context", "out_proj", "mlpwi", "mlpwo", ELEMENTWISE)
OPTIMIZER = "optimizer"
_GROUPS = {"qkv_proj": _QKV}

# Checkpoints about which there is no choice.
GATHERED = "gathered weights"  # never kept
STATISTICS = "statistics"  # always kept

# What is recomputed where the choice is left open. Each saves more memory than the one before.
_LADDER = (
    (),
    (ELEMENTWISE,),
    (ELEMENTWISE, "mlpwi"),
    (ELEMENTWISE, "mlpwi", "mlpwo", "out_proj", "context"),
    ACTIVATIONS[1:],
)

Names = str | Collection[str]


class Remat(NamedTuple):
    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()  # which may hold the optimizer's state too

    def does_more_than(self, other: "Remat") -> bool:
        """Whether it recomputes and offloads all that the other does."""
        return self.recomputed >= other.recomputed and self.offloaded >= other.offloaded

    def places(self) -> dict[str, str]:
        chosen = dict.fromkeys(self.recomputed, "recompute") | dict.fromkeys(
            self.offloaded, "offload"
        )
        return {name: chosen.get(name, "keep") for name in ACTIVATIONS}


KEEP_ALL = Remat()

Policies = list[list[Remat]]  # a later list is for where nothing in an earlier one fits


def policies(keep: object, recompute: object, offload: object) -> Policies:
    """Those that a user's choices leave open. One that does more than another comes after it."""
    held = _flag_or_names("keep", keep, ACTIVATIONS)
    redone = _flag_or_names("recompute", recompute, ACTIVATIONS)
    sent = _flag_or_names("offload", offload, (*ACTIVATIONS, OPTIMIZER))
    named = [x if isinstance(x, frozenset) else frozenset() for x in (held, redone, sent)]
    for name in sorted(named[0] & named[1] | (named[0] | named[1]) & named[2]):
        raise Error(f"{name} is in two of keep, recompute and offload; name it once")
    if INPUT in named[1]:
        raise Error(f"{INPUT} is what the rest is recomputed from; keep it or offload it")
    if held is True and True in (redone, sent):
        other = "recompute" if redone is True else "offload"
        raise Error(f"keep and {other} both take all the activations; give names for one of them")
    kept = frozenset(ACTIVATIONS) - named[1] - named[2] if held is True else named[0]
    if redone is False and sent is None:
        sent = False
    choices = {None: _LADDER, True: _LADDER[-1:], False: _LADDER[:1]}
    ladder = [redone] if isinstance(redone, frozenset) else choices[redone]
    found = [
        Remat(recomputed, offloaded - kept)
        for recomputed in (frozenset(rung) - kept - named[2] for rung in ladder)
        for offloaded in _offloads(sent, frozenset(ACTIVATIONS) - recomputed)
    ]
    found = list(dict.fromkeys(found))
    last_resort = [Remat(recomputed, offloaded | {OPTIMIZER}) for recomputed, offloaded in found]
    return [found, last_resort] if sent is None or sent is True else [found]


def _offloads(
    given: bool | frozenset[str] | None, saved: frozenset[str]
) -> Iterator[frozenset[str]]:
    if given is None:
        yield from map(frozenset, ((), (INPUT,)))
    if given is True or (given is None and "mlpwi" not in saved):  # no host link keeps up with it
        yield saved
    elif given is not None:
        yield given or frozenset()


def _flag_or_names(
    what: str, given: object, known: Collection[str]
) -> bool | frozenset[str] | None:
    if given is None or isinstance(given, bool | np.bool_):
        return None if given is None else bool(given)
    if isinstance(given, str) and given.lower() in ("all", "none"):
        return given.lower() == "all"
    return _names(what, given, known)


def _names(what: str, given: object, known: Collection[str]) -> frozenset[str]:
    """From a list, or from one string with commas or plus signs."""
    if isinstance(given, str):
        given = given.replace(",", " ").replace("+", " ").split()
    if not isinstance(given, list | tuple | set | frozenset):
        fix = "give True or False, or names, such as ['context', 'mlpwi']"
        raise Error(f"{what} is {given!r:.40}; {fix}")
    found = frozenset(x for name in map(str, given) for x in _GROUPS.get(name, [name]))
    for name in sorted(found.difference(known)):
        raise Error(f"{what} names {name!r:.40}; {suggest(name, [*known, *_GROUPS])}")
    return found
