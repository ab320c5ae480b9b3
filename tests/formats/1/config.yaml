name: tiny
seed: 0
backend: numpy
precision: fp32
tensorboard: false
data:
  name: npz
  path: tiny.npz
  classes: [red, green, γάτα]
  validation: 0.2
  limit: null
  normalize: true
  augment: {flip: true, shift: 1, fill: zero, cutout: 0, crop: null}
  skip_unreadable: false
model:
  input: [6, 6, 3]
  layers:
  - conv:
      filters: 4
      kernel: [3, 2]
      stride: 1
      padding: same
      bias: true
      init: he
      trainable: true
  - batchnorm: {momentum: 0.1, eps: 1.0e-05, scale: true, trainable: true}
  - relu
  - residual:
      layers:
      - conv: {filters: 2, kernel: 3, stride: 2, padding: same, bias: false, init: he, trainable: true}
      - gelu
      shortcut:
      - conv: {filters: 2, kernel: 1, stride: 1, padding: same, bias: true, init: he, trainable: true}
      - maxpool: {size: 2, padding: 0}
  - avgpool: {size: 2, stride: 1, padding: 0}
  - leaky_relu: {slope: 0.2}
  - conv: {filters: 8, kernel: 3, stride: 1, padding: same, bias: true, init: he, trainable: true}
  - global_avgpool
  - flatten
  - sigmoid
  - product: {group: 2}
  - dropout: {rate: 0.1}
  - tanh
  - dense: {units: 3, bias: true, init: he, trainable: true}
  - scale: {factor: 2.0}
  - softmax
  weights: null
  new_head: false
  freeze: []
loss: {name: cross_entropy, label_smoothing: 0.1, class_weights: null, reduction: mean}
optimizer:
  name: adamw
  lr: 0.03
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.01
  groups:
  - {match: '*.bias', lr_factor: 1.0, decay_factor: 0.0}
schedule: {name: cosine, warmup: 0.0}
train: {epochs: 2, batch_size: 16, accumulate: 1, clip_norm: null, tolerance: null, patience: null}
