"""The sizes past which input is refused. ``docs/reference/scans.md`` states them."""

MEGABYTE = 1_000_000

SETTINGS_BYTES = 4 * MEGABYTE
KEY_PARTS = 16
TABLE_BYTES = 64 * MEGABYTE
SERIES_BYTES = 128 * MEGABYTE
STACK_BYTES = 2_000 * MEGABYTE

TABLE_ROWS = 100_000
TABLE_COLUMNS = 5_000
TABLE_CELLS = 10_000_000

REGIONS = 2_000
#: Their pairs are resampled, and messages grow with the square of their number.
MOST_NETWORKS = 40
VOLUMES = 100_000
SERIES_VALUES = 20_000_000
STACK_VALUES = 250_000_000
#: In seconds. Anything longer was given in milliseconds.
LONGEST_TR = 30.0

FOLDER_ENTRIES = 2_000_000
DOWNLOAD_BYTES = 128 * MEGABYTE
ARCHIVE_MEMBERS = 100_000
ARCHIVE_BYTES = 20_000 * MEGABYTE
#: Text series shrink about threefold in an archive.
ARCHIVE_EXPANSION = 50
IMAGE_VOXELS = 30_000_000
BOLD_VALUES = 2_000_000_000
