"""FedDOSE, its baselines and its controls. Importing this package registers them all."""

from feddose.learning.methods import controls, fedavg, feddose, prototypes  # noqa: F401
