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
  augment: {flip: alternate, shift: 1, fill: reflect, cutout: 0, crop: null, flip_vertical: false, rotate: 10.0, brightness: 0.0,
    contrast: 0.0, saturation: 0.0, mixup: 0.2, cutmix: 0.0}
  skip_unreadable: false
  fit: pad
  white_level: 4095
  targets: null
  file_column: null
  label_column: null
  images: null
  tags: null
model:
  input: [6, 6, 3]
  layers:
  - conv: {filters: 4, kernel: 3, stride: 1, padding: same, bias: true, init: he, trainable: true, groups: 1, dilation: 1}
  - conv: {filters: 4, kernel: 3, stride: 1, padding: same, bias: true, init: he, trainable: true, groups: 2, dilation: 2}
  - batchnorm: {momentum: 0.1, eps: 1.0e-05, scale: true, trainable: true}
  - cnnlab.silu
  - cnnlab.gate:
      layers:
      - global_avgpool
      - dense: {units: 4, bias: true, init: he, trainable: true}
      - cnnlab.hardsigmoid
  - cnnlab.concat:
      branches:
      - [cnnlab.relu6]
      - - maxpool: {size: 2, padding: 0}
        - cnnlab.layernorm: {eps: 1.0e-05, trainable: true}
        - cnnlab.concat:
            branches:
            - - cnnlab.upsample: {factor: 2, mode: nearest}
            - - cnnlab.conv_transpose: {filters: 2, kernel: 2, stride: 2, padding: 0, output_padding: 0, bias: true, init: he,
                  trainable: true}
  - cnnlab.groupnorm: {groups: 2, eps: 1.0e-05, trainable: true}
  - cnnlab.hardswish
  - cnnlab.repeat:
      times: 2
      layers:
      - residual:
          layers:
          - conv: {filters: 10, kernel: 3, stride: 1, padding: same, bias: true, init: he, trainable: true, groups: depthwise,
              dilation: 1}
          - gelu: {exact: true}
          - cnnlab.channel_scale: {start: 0.5, trainable: true}
          shortcut: []
          drop: 0.1
  - avgpool: {size: 3, padding: 0}
  - cnnlab.reshape:
      shape: [40]
  - dense: {units: 3, bias: true, init: he, trainable: true}
  weights: null
  new_head: false
  freeze: []
loss: {name: cross_entropy, label_smoothing: 0.0, class_weights: null, reduction: mean, ignore: 255}
optimizer:
  name: rmsprop
  lr: 0.003
  alpha: 0.99
  eps: 1.0e-08
  momentum: 0.5
  weight_decay: 0.0
  groups: []
schedule: {name: constant, warmup: 0.0}
train: {epochs: 2, batch_size: 7, accumulate: 1, clip_norm: null, tolerance: null, patience: null, drop_last: true, average: 0.5}
test_augment: {flip: false, shift: 0}
