"""Our format on disk. Start at `contents`, the description that every kind of checkpoint opens as."""
