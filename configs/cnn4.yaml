# A small CNN that tells four CIFAR-10 classes apart.
name: cnn4
seed: 0
backend: auto
precision: mixed

data:
  name: cifar10
  classes: [bird, cat, dog, ship]
  augment: {flip: true}

model:
  input: [32, 32, 3]
  layers:
    - conv: {filters: 32, kernel: 3, padding: same}
    - relu
    - maxpool: 2
    - conv: 64
    - relu
    - maxpool: 2
    - flatten
    - dense: 128
    - relu
    - dense: 4
    - softmax

loss: cross_entropy
optimizer: {name: adam, lr: 1e-3}
schedule: cosine
train: {epochs: 10, batch_size: 128}
