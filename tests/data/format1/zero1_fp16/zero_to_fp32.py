#!/usr/bin/env python
"""Writes this checkpoint's weights as one fp32 state dict. Run it with --help. It needs dsbackend."""

from dsbackend.checkpoint.zero_to_fp32 import main

if __name__ == "__main__":
    main()
