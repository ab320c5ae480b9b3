# A small CNN with batch norm and dropout, for Fashion-MNIST's ten kinds of clothing.
name: fashion_mnist
seed: 0
backend: auto
precision: mixed

data:
  name: fashion_mnist

model:
  input: [28, 28, 1]
  layers:
    # Batch norm subtracts the mean, so a layer before it has no use for a bias.
    - conv: {filters: 32, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - conv: {filters: 64, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - flatten
    - dense: {units: 128, bias: false}
    - batchnorm
    - relu
    - dropout: 0.25
    - dense: 10
    - softmax

loss: cross_entropy
optimizer: {name: adam, lr: 3e-3}
schedule: {name: linear, warmup: 0.1}
train: {epochs: 5, batch_size: 128}
