# 94% on CIFAR-10 in eight epochs: a simplified form of Keller Jordan's airbench94_muon.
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
    - dense: {units: 10, bias: false, init: he}  # the scale makes its scores small
    - scale: 0.0442
    - softmax

loss: {name: cross_entropy, label_smoothing: 0.2}
optimizer:
  name: muon  # for the six 3×3 convolutions
  lr: 0.24
  momentum: 0.6
  steps: 3
  renormalize: true
  rest:
    name: sgd
    lr: 10.46
    momentum: 0.85
    nesterov: true
    weight_decay: 0.000382  # lr · weight_decay is 0.004, for the head and for the biases
    groups: [{match: "batchnorm*.bias", lr_factor: 10.13, decay_factor: 0.0987}]
schedule: {name: linear, end: 0}
train: {epochs: 8, batch_size: 2000, drop_last: true}
test_augment: {flip: true, shift: 1}
