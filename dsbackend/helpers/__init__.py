"""The small functions and classes that trainers import from DeepSpeed. The library itself uses none of them."""
