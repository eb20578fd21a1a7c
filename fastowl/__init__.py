"""Open-world image classification: learn classes, then discover new ones without forgetting."""

import lazy_loader

__version__ = "0.4.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that `fastowl.ops`
# and `fastowl --help` do not load the rest.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
