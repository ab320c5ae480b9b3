# Written by cnnlab. Running this config repeats the run.
name: tiny
seed: 0
backend: numpy
precision: fp32
fuse: true
tune: auto
tensorboard: false
task: classes
data:
  name: npz
  path: tiny.npz
  classes: [red, green, γάτα]
  validation: 0.0
  folds: 5
  fold: 1
  limit: null
  normalize: true
  augment: {flip: true, shift: 0, fill: zero, cutout: 0, crop: null, flip_vertical: false, rotate: 0.0, brightness: 0.0, contrast: 0.0,
    saturation: 0.0, mixup: 0.0, cutmix: 0.0}
  fit: crop
  white_level: null
  targets: null
model:
  input: [6, 6, 3]
  layers:
  - conv: {filters: 4, kernel: 3, stride: 1, padding: same, bias: true, init: 0.2, trainable: true, groups: 1, dilation: 1}
  - batchnorm: {momentum: 0.1, eps: 1.0e-05, scale: true, trainable: true}
  - silu
  - global_avgpool
  - dense: {units: 3, bias: true, init: auto, trainable: true}
  weights: null
  decoder: none
  new_head: false
  freeze: []
loss:
- {name: cross_entropy, label_smoothing: 0.0, class_weights: null, reduction: mean, ignore: 255, weight: 1.0}
- {name: focal, gamma: 2.0, reduction: mean, ignore: 255, weight: 0.5, class_weights: null, activation: softmax}
optimizer:
  name: adam
  lr: 0.03
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.0
  groups: []
schedule: {name: constant, warmup: 0.0}
train: {epochs: 2, batch_size: 16, accumulate: 1, clip_norm: null, tolerance: null, patience: null, drop_last: false, average: 0.5,
  monitor: balanced_accuracy}
test_augment: {flip: false, shift: 0}
