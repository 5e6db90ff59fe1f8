"""The layer sizes that the networks, their kernels and their exports share."""

FIRST_LAYER_WIDTH = 64
CONV_KERNEL_SIZE = 3
HIDDEN_LAYER_WIDTH = 32
