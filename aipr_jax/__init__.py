"""Optical flow diagnostics in JAX: volumetric PIV and spray classification.

Names load when first used, from the list in `__init__.pyi`. Volumes are (z, y, x), points (x, y, z), and pixels
(column, row) with (0, 0) the centre of the top-left one.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
