"""``export``: each person's edges and network measures as files."""
