# Written by cnnlab. Running this config repeats the run.
name: tiny
seed: 0
backend: numpy
precision: fp32
fuse: true
tune: auto
tensorboard: false
data:
  name: npz
  path: tiny.npz
  classes: [red, green, γάτα]
  validation: 0.2
  limit: null
  normalize: true
  augment: {flip: alternate, shift: 1, fill: reflect, cutout: 0, crop: null}
  skip_unreadable: false
  fit: pad
  white_level: 4095
model:
  input: [6, 6, 3]
  layers:
  - conv: {filters: 2, kernel: 3, stride: 1, padding: same, bias: true, init: he, trainable: true}
  - relu
  - flatten
  - dense: {units: 3, bias: true, init: he, trainable: true}
  weights: null
  new_head: false
  freeze: []
loss: {name: cross_entropy, label_smoothing: 0.0, class_weights: null, reduction: mean}
optimizer:
  name: sgd
  lr: 0.03
  momentum: 0.9
  weight_decay: 0.0
  groups: []
  nesterov: false
schedule: {name: constant, warmup: 0.0}
train: {epochs: 2, batch_size: 7, accumulate: 1, clip_norm: null, tolerance: null, patience: null, drop_last: true}
test_augment: {flip: false, shift: 0}
