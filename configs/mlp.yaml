# A network of dense layers alone, for MNIST's handwritten digits.
name: mlp
seed: 0
backend: auto
precision: mixed

data:
  name: mnist

model:
  input: [28, 28, 1]
  layers:
    - flatten
    - dense: 256
    - relu
    - dense: 128
    - relu
    - dense: 10
    - softmax

loss: cross_entropy
optimizer: {name: adam, lr: 1e-3}
schedule: cosine
train: {epochs: 10, batch_size: 128}
