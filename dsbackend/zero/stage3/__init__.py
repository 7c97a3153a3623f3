"""Stage 3: gathering each unit's parameters just while the model uses them."""
