"""What every other package needs: errors, wording, storage, the cache and workers."""
