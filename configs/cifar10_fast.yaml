# 94% on CIFAR-10 in twelve epochs: a simplified form of Keller Jordan's airbench94.
# The network and the recipe are from https://github.com/KellerJordan/cifar10-airbench
name: cifar10_fast
seed: 0
backend: auto
precision: mixed

data:
  name: cifar10
  augment: {flip: alternate, shift: 2, fill: reflect}

# &name marks a set of options, and *name repeats it.
model:
  input: [32, 32, 3]
  layers:
    # Fitted to the training images once, and then left alone.
    - conv: {filters: 24, kernel: 2, padding: valid, init: whitening, trainable: false}
    - gelu

    # Pooling first leaves batch norm and GELU a quarter of the work. Maps: 31, 15, 7, 3.
    - conv: &conv64 {filters: 64, bias: false, init: identity}
    - maxpool: 2
    - batchnorm: &norm {scale: false, momentum: 0.4}
    - gelu
    - conv: *conv64
    - batchnorm: *norm
    - gelu

    - conv: &conv256 {filters: 256, bias: false, init: identity}
    - maxpool: 2
    - batchnorm: *norm
    - gelu
    - conv: *conv256
    - batchnorm: *norm
    - gelu

    - conv: *conv256
    - maxpool: 2
    - batchnorm: *norm
    - gelu
    - conv: *conv256
    - batchnorm: *norm
    - gelu

    - maxpool: 3
    - flatten
    - dense: {units: 10, bias: false, init: uniform}
    - scale: 0.1111111111111111  # 1/9
    - softmax

loss: {name: cross_entropy, label_smoothing: 0.2}
optimizer:
  name: sgd
  lr: 1.5
  momentum: 0.85
  nesterov: true
  weight_decay: 0.00133
  groups: [{match: "batchnorm*.bias", lr_factor: 64, decay_factor: 0.015625}]  # 1/64
schedule: {name: linear, warmup: 0.23, start: 0.2, end: 0}
train: {epochs: 12, batch_size: 1024, drop_last: true}
test_augment: {flip: true, shift: 1}
