"""Saving and loading by the ranks of a running job. Start at `saving.save` and `loading.load`."""
