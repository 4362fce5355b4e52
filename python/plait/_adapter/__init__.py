"""Builds `plait._C`, the one compiled part of the package that depends on PyTorch's version."""


class AdapterError(RuntimeError):
    """The adapter cannot be built or loaded."""
