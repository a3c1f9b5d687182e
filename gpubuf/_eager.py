"""Keeping `torch.compile` out of gpubuf's calls, whose work is already compiled."""

import inspect
from typing import TypeVar

import torch

Class = TypeVar("Class", bound=type)

SPECIAL = ("__init__", "__len__", "__next__")
_frames = torch._C._dynamo.eval_frame


def eager(cls: Class) -> Class:
    """Make each public method one graph break, inside which nothing is traced.

    `torch.compiler.disable` does the same, but it takes a second to import and adds a wrapper to
    every call. These are the marks that it leaves for the compiler to find.
    """
    for name, member in vars(cls).items():
        function = (
            member.fset if isinstance(member, property) else getattr(member, "__func__", member)
        )
        if inspect.isfunction(function) and (name in SPECIAL or not name.startswith("_")):
            function._torchdynamo_disable = True  # type: ignore[attr-defined]
            if hasattr(_frames, "set_code_exec_strategy"):  # from torch 2.7 on
                skip = _frames._FrameAction.SKIP
                _frames.set_code_exec_strategy(
                    function.__code__, _frames._FrameExecStrategy(skip, skip)
                )
    return cls
