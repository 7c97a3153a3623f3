"""DeepSpeed's checkpoint layouts: `read` opens them as a `Checkpoint`, and `export` writes them."""
