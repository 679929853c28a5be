"""Many chips on a torus: collectives, sharded programs and plans. Event-level, not clocked."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use,
# so that a collective does not wait for the compiler to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
