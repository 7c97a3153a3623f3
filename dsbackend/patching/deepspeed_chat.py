"""What we know of DeepSpeed-Chat, and of the many programs that have copied its utilities."""

import sys
from traceback import walk_stack


def is_saving_a_file_to_overwrite() -> bool:
    """Whether the caller is `save_hf_format`, which pickles the state dict on rank 0 at every stage.

    At stage 3 all ranks then call `save_zero_three_model`, which overwrites that file with the gathered weights.
    """
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return any(f.f_code.co_name == "save_hf_format" and "save_zero_three_model" in f.f_globals for f in frames)
