"""The functions of other libraries that we wrap, so that they work on a sharded model."""
