"""The matrix products of linear layers in 8 bits: `quantization.subchannel`."""
