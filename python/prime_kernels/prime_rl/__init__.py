"""Runs the routed experts of a Prime-RL model on our kernels.

This package imports nothing from Prime-RL, and recognizes its modules by their class names and attributes. It
supports two designs of Prime-RL's MoE layer:

- Before `set_compute`, as at commit 559b44772, each kind of experts has its own class, and `apply` replaces
  methods of the layer and of its experts.
- With `set_compute`, there is one class of experts, which takes a compute object, and a token dispatcher
  brings the experts their rows. `apply` installs a compute object of ours.
"""

from ._apply import apply

__all__ = ["apply"]
