"""keras_start.py MODEL.keras: import TensorFlow, load the model and print a line. It scores nothing."""

import os
import sys

import keras

if __name__ == "__main__":
    network = keras.saving.load_model(sys.argv[1], compile=False)
    print(f"Keras {keras.__version__} loaded {network.count_params()} weights", flush=True)
    # Skip TensorFlow's teardown, which must not be timed.
    os._exit(0)
