"""A folder that goes on a rank's PYTHONPATH for the sake of its `sitecustomize`."""
