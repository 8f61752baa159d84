"""usage: hvrun -np 2 python train_keras.py"""

import fashion_mnist as data
import keras
import numpy as np
from keras.layers import Dense

import hvcore.keras as hvd

options = data.parse_options()
hvd.init()
keras.utils.set_random_seed(hvd.rank())

share = data.share_of(options.samples, hvd.rank(), hvd.size())
images, labels = (each[share] for each in data.load(options.data, "train"))

model = keras.Sequential([keras.Input([784]), Dense(128, "tanh"), Dense(10)])
model.compile(
    hvd.DistributedOptimizer(keras.optimizers.SGD(0.02, momentum=0.9)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
    jit_compile=False,
)
model.fit(
    images,
    labels,
    batch_size=data.BATCH // hvd.size(),
    epochs=options.epochs,
    shuffle=False,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ],
    verbose=2 if hvd.rank() == 0 else 0,
)

if hvd.rank() == 0:
    _, accuracy = model.evaluate(*data.load(options.data, "t10k"), batch_size=1000, verbose=0)
    print(f"test accuracy {accuracy:.1%}")
    if options.save:
        np.save(options.save, np.concatenate([each.ravel() for each in model.get_weights()]))
