# ResNet-18 (He, Zhang, Ren and Sun, 2015) with a 3×3 stem, for all ten CIFAR-10 classes.
# The training settings are DeVries and Taylor's (https://github.com/uoguelph-mlrg/Cutout), but with
# a schedule that suits any number of epochs.
name: resnet18
seed: 0
backend: auto
precision: mixed

data:
  name: cifar10
  augment: {flip: true, shift: 4, fill: zero, cutout: 16}

# &name marks a set of options, and *name repeats it.
model:
  input: [32, 32, 3]
  layers:
    - conv: {filters: 64, bias: false, init: uniform}
    - batchnorm
    - relu

    - residual:
        name: block1_1
        layers:
          - conv: &conv64 {filters: 64, padding: 1, bias: false, init: uniform}
          - batchnorm
          - relu
          - conv: *conv64
          - batchnorm
    - relu
    - residual:
        name: block1_2
        layers: [conv: *conv64, batchnorm, relu, conv: *conv64, batchnorm]
    - relu

    - residual:
        name: block2_1
        layers:
          - conv: {filters: 128, stride: 2, padding: 1, bias: false, init: uniform}
          - batchnorm
          - relu
          - conv: &conv128 {filters: 128, padding: 1, bias: false, init: uniform}
          - batchnorm
        shortcut:
          - conv: {filters: 128, kernel: 1, stride: 2, padding: 0, bias: false, init: uniform}
          - batchnorm
    - relu
    - residual:
        name: block2_2
        layers: [conv: *conv128, batchnorm, relu, conv: *conv128, batchnorm]
    - relu

    - residual:
        name: block3_1
        layers:
          - conv: {filters: 256, stride: 2, padding: 1, bias: false, init: uniform}
          - batchnorm
          - relu
          - conv: &conv256 {filters: 256, padding: 1, bias: false, init: uniform}
          - batchnorm
        shortcut:
          - conv: {filters: 256, kernel: 1, stride: 2, padding: 0, bias: false, init: uniform}
          - batchnorm
    - relu
    - residual:
        name: block3_2
        layers: [conv: *conv256, batchnorm, relu, conv: *conv256, batchnorm]
    - relu

    - residual:
        name: block4_1
        layers:
          - conv: {filters: 512, stride: 2, padding: 1, bias: false, init: uniform}
          - batchnorm
          - relu
          - conv: &conv512 {filters: 512, padding: 1, bias: false, init: uniform}
          - batchnorm
        shortcut:
          - conv: {filters: 512, kernel: 1, stride: 2, padding: 0, bias: false, init: uniform}
          - batchnorm
    - relu
    - residual:
        name: block4_2
        layers: [conv: *conv512, batchnorm, relu, conv: *conv512, batchnorm]
    - relu

    - global_avgpool
    - dense: {units: 10, init: uniform}
    - softmax

loss: cross_entropy
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: linear, warmup: 0.15}
train: {epochs: 200, batch_size: 128}
