"""A node's place in its model, as a path."""

import itertools
import re
from collections.abc import Sequence

_NUMBER = re.compile(r"(?<=[._])\d+(?=\.|$)|(?<=block)\d+[a-z]?|^\d+(?=\.|$)")


def path_of(name: str, module: str) -> str:
    """As PyTorch's older exporter names nodes: in "transformer.h.0.attn", /transformer/h.0/attn/NAME."""
    if not module:
        return name
    levels = re.sub(r"\.(?!\d+(?:\.|$))", "/", module)
    return f"/{levels}/{name}"


def folded_module(path: str) -> str:
    """The module of a path, with the numbers of repeated blocks as *. A bare name stands for its like."""
    *levels, name = path.strip("/").split("/")
    # PyTorch repeats a container's name in its child's: layer1/layer1.0.
    levels = [level for level, child in zip(levels, [*levels[1:], ""]) if not child.startswith(f"{level}.")]
    folded = [_NUMBER.sub("*", level) for level in levels]
    # Inside a block, the last number is a step of a Sequential, as in conv.1, and no repeat, as in blocks.1.
    if folded[:-1] != levels[:-1] and not re.search(r"s[._]\d", levels[-1]):
        folded[-1] = levels[-1]
    return "/".join(folded) or re.sub(r"\d+", "*", re.sub(r"[_.#]\d+$", "", name))


def without_shared_start(modules: Sequence[str]) -> list[str]:
    """The levels that all the nested ones start with, as a wrapper's, tell none apart."""
    levels = zip(*(module.split("/")[:-1] for module in modules if "/" in module))
    shared = itertools.takewhile(lambda names: len(set(names)) == 1 and "*" not in names[0], levels)
    start = "".join(f"{names[0]}/" for names in shared)
    short = [module.removeprefix(start) for module in modules]
    return short if len(set(short)) == len(short) else list(modules)
