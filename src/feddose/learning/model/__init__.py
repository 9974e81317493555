"""PyTorch modules that know no site and no file. Shape names are in ``feddose.connectivity``."""
