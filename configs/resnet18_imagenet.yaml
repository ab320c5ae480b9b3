# ResNet-18 (He, Zhang, Ren and Sun, 2015): 224×224 images, 1,000 classes.
# From "Deep Residual Learning for Image Recognition", arXiv:1512.03385.
# It takes torchvision's and timm's weights: cnnlab import --weights hf:timm/resnet18.a1_in1k
# Or it trains on your own images, a folder for each class: --set data.path=FOLDER
name: resnet18_imagenet
seed: 0
backend: auto
precision: mixed

data:
  name: folder
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}  # ImageNet's
  augment: {flip: true}

# Padding is a number, as in PyTorch: with a stride, `same` would pad less at the top and left.
# &name marks a set of options, and *name repeats it.
model:
  input: [224, 224, 3]
  layers:
    - conv: {filters: 64, kernel: 7, stride: 2, padding: 3, bias: false}
    - batchnorm
    - relu
    - maxpool: {size: 3, stride: 2, padding: 1}

    - residual:
        name: block1_1
        layers:
          - conv: &conv64 {filters: 64, padding: 1, bias: false}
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
          - conv: {filters: 128, stride: 2, padding: 1, bias: false}
          - batchnorm
          - relu
          - conv: &conv128 {filters: 128, padding: 1, bias: false}
          - batchnorm
        shortcut: [conv: {filters: 128, kernel: 1, stride: 2, padding: 0, bias: false}, batchnorm]
    - relu
    - residual:
        name: block2_2
        layers: [conv: *conv128, batchnorm, relu, conv: *conv128, batchnorm]
    - relu

    - residual:
        name: block3_1
        layers:
          - conv: {filters: 256, stride: 2, padding: 1, bias: false}
          - batchnorm
          - relu
          - conv: &conv256 {filters: 256, padding: 1, bias: false}
          - batchnorm
        shortcut: [conv: {filters: 256, kernel: 1, stride: 2, padding: 0, bias: false}, batchnorm]
    - relu
    - residual:
        name: block3_2
        layers: [conv: *conv256, batchnorm, relu, conv: *conv256, batchnorm]
    - relu

    - residual:
        name: block4_1
        layers:
          - conv: {filters: 512, stride: 2, padding: 1, bias: false}
          - batchnorm
          - relu
          - conv: &conv512 {filters: 512, padding: 1, bias: false}
          - batchnorm
        shortcut: [conv: {filters: 512, kernel: 1, stride: 2, padding: 0, bias: false}, batchnorm]
    - relu
    - residual:
        name: block4_2
        layers: [conv: *conv512, batchnorm, relu, conv: *conv512, batchnorm]
    - relu

    - global_avgpool
    - dense: {units: 1000, name: head}
    - softmax

loss: cross_entropy
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: cosine, warmup: 0.05}
train: {epochs: 90, batch_size: 64, accumulate: 4}
