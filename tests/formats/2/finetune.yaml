# Fine-tunes a pretrained ResNet-18 on your own images: --set data.path=FOLDER
# The folder holds a folder for each class. The network is that of resnet18_imagenet, and the
# weights are Ross Wightman's, trained on ImageNet ("ResNet strikes back", arXiv:2110.00476).
name: finetune
seed: 0
backend: auto
precision: mixed

data:
  name: folder
  validation: 0.1  # unless the folder has a val/ of its own
  augment: {flip: true, crop: 0.5}

# Padding is a number, as in PyTorch: with a stride, `same` would pad less at the top and left.
# &name marks a set of options, and *name repeats it.
model:
  weights: hf:timm/resnet18.a1_in1k
  new_head: true  # the head below gets an output for each of your classes
  freeze: [conv1, batchnorm1, block1_*, block2_*]  # edges and textures suit any photograph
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

loss: {name: cross_entropy, label_smoothing: 0.1, class_weights: balanced}
optimizer:
  name: adamw
  lr: 5e-4
  groups: [{match: head.*, lr_factor: 10}]  # it starts from nothing
schedule: {name: cosine, warmup: 0.15}
train: {epochs: 8, batch_size: 32}
