"""Changing other libraries' modules in place, and what we know of those libraries."""
