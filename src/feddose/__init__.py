"""FedDOSE: federated classification of resting-state fMRI. For research, not diagnosis.

``__init__.pyi`` lists the public API. Each name is imported on first use, so ``--help`` is quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
