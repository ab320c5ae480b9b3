# VGG16 (Simonyan and Zisserman, 2014) with batch norm, for all ten CIFAR-10 classes.
name: vgg16
seed: 0
backend: auto
precision: mixed

data:
  name: cifar10
  augment: {flip: true, shift: 4, fill: zero}

model:
  input: [32, 32, 3]
  layers:
    # Batch norm subtracts the mean, so a convolution before it has no use for a bias.
    - conv: {filters: 64, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 64, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - conv: {filters: 128, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 128, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - conv: {filters: 256, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 256, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 256, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - conv: {filters: 512, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 512, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 512, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - conv: {filters: 512, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 512, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 512, bias: false}
    - batchnorm
    - relu
    - maxpool: 2

    - flatten
    - dense: 10
    - softmax

loss: cross_entropy
optimizer: {name: sgd, lr: 0.05, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: linear, warmup: 0.2}
train: {epochs: 60, batch_size: 128}
