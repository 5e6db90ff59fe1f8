"""Local training with Numba or Keras."""
