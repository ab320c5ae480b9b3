# Written by cnnlab. Running this config repeats the run.
name: cifar10_fast
seed: 1
backend: auto
precision: mixed
tensorboard: false
data:
  name: cifar10
  path: null
  classes: null
  validation: 0.0
  limit: null
  normalize: true
  augment: {flip: alternate, shift: 2, fill: reflect, cutout: 0, crop: null}
  skip_unreadable: false
model:
  input: [32, 32, 3]
  layers:
  - conv: {filters: 24, kernel: 2, stride: 1, padding: valid, bias: true, init: whitening, trainable: false}
  - gelu
  - conv: {filters: 64, kernel: 3, stride: 1, padding: same, bias: false, init: identity, trainable: true}
  - maxpool: {size: 2, padding: 0}
  - batchnorm: {momentum: 0.4, eps: 1.0e-05, scale: false, trainable: true}
  - gelu
  - conv: {filters: 64, kernel: 3, stride: 1, padding: same, bias: false, init: identity, trainable: true}
  - batchnorm: {momentum: 0.4, eps: 1.0e-05, scale: false, trainable: true}
  - gelu
  - conv: {filters: 256, kernel: 3, stride: 1, padding: same, bias: false, init: identity, trainable: true}
  - maxpool: {size: 2, padding: 0}
  - batchnorm: {momentum: 0.4, eps: 1.0e-05, scale: false, trainable: true}
  - gelu
  - conv: {filters: 256, kernel: 3, stride: 1, padding: same, bias: false, init: identity, trainable: true}
  - batchnorm: {momentum: 0.4, eps: 1.0e-05, scale: false, trainable: true}
  - gelu
  - conv: {filters: 256, kernel: 3, stride: 1, padding: same, bias: false, init: identity, trainable: true}
  - maxpool: {size: 2, padding: 0}
  - batchnorm: {momentum: 0.4, eps: 1.0e-05, scale: false, trainable: true}
  - gelu
  - conv: {filters: 256, kernel: 3, stride: 1, padding: same, bias: false, init: identity, trainable: true}
  - batchnorm: {momentum: 0.4, eps: 1.0e-05, scale: false, trainable: true}
  - gelu
  - maxpool: {size: 3, padding: 0}
  - flatten
  - dense: {units: 10, bias: false, init: uniform, trainable: true}
  - scale: {factor: 0.1111111111111111}
  - softmax
  weights: null
  new_head: false
  freeze: []
loss: {name: cross_entropy, label_smoothing: 0.2, class_weights: null, reduction: mean}
optimizer:
  name: sgd
  lr: 1.5
  momentum: 0.85
  weight_decay: 0.00133
  groups:
  - {match: batchnorm*.bias, lr_factor: 64.0, decay_factor: 0.015625}
  nesterov: true
schedule: {name: linear, start: 0.2, end: 0.0, warmup: 0.23}
train: {epochs: 12, batch_size: 1024, accumulate: 1, clip_norm: null, tolerance: null, patience: null, drop_last: true}
test_augment: {flip: true, shift: 1}
