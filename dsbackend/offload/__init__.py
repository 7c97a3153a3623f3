"""Where a buffer lives (device, host or disk), and how it moves."""
