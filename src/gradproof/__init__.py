"""Is this hand-written gradient right, and if not, what is wrong with it?

PYTEST_DONT_REWRITE: `gradproof check` imports this before pytest starts, and pytest would warn of that.
"""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so that importing the package costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
