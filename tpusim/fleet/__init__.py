"""Many jobs and their faults: goodput and placement. Event-level, not clocked."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use,
# so that each simulation loads only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
