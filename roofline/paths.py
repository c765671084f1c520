"""A node's place in its model, as a path."""

import re


def path_of(name: str, module: str) -> str:
    """As PyTorch's older exporter names nodes: in "transformer.h.0.attn", /transformer/h.0/attn/NAME."""
    levels = re.sub(r"\.(?!\d+(?:\.|$))", "/", module)
    return f"/{levels}/{name}" if module else name


def folded_module(path: str) -> str:
    """The module of a path, with the numbers of repeated blocks as *. A bare name stands for its like."""
    *levels, name = path.strip("/").split("/")
    folded = [re.sub(r"(?<=[._])\d+(?=\.|$)|(?<=block)\d+[a-z]?|^\d+(?=\.|$)", "*", level) for level in levels]
    # PyTorch repeats a container's name in its child's: layer1/layer1.0.
    kept = [level for level, child in zip(folded, [*folded[1:], ""]) if not child.startswith(f"{level}.")]
    return "/".join(kept) or re.sub(r"\d+", "*", re.sub(r"[_.#]\d+$", "", name))
