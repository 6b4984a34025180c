"""Seconds for one step of one `classic` member under `fit`. Arguments: DATA.npz STEPS POLICY STEPS_PER_EXECUTION"""

import sys
import time

import keras
import numpy as np
from keras_models import build_classic

data, steps = np.load(sys.argv[1]), int(sys.argv[2])
images, labels = data["x_train"][: steps * 100, ..., None].astype("float32"), data["y_train"][: steps * 100]
keras.mixed_precision.set_global_policy(sys.argv[3])
seconds = 0.0
for _ in range(5):
    model = build_classic()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], jit_compile=False, steps_per_execution=int(sys.argv[4]))
    model.fit(images[:1000], labels[:1000], batch_size=100, verbose=0)  # compiling is excluded
    start_time = time.perf_counter()
    model.fit(images, labels, batch_size=100, verbose=0)
    seconds += time.perf_counter() - start_time
print(seconds / (5 * steps))
