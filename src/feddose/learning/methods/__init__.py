"""FedDOSE, its baselines and its controls. Importing this package registers them all."""

from feddose.learning.methods import (  # noqa: F401
    controls,
    drift,
    fedavg,
    feddose,
    paper,
    private,
    prototypes,
    static,
)
