# The original VGG16 (Simonyan and Zisserman, 2014): 224×224 images, 1,000 classes.
# It trains on your own images, a folder for each class: --set data.path=FOLDER
name: vgg16_imagenet
seed: 0
backend: auto
precision: mixed

data:
  name: folder
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}  # ImageNet's
  augment: {flip: true}

model:
  input: [224, 224, 3]
  layers:
    - conv: 64
    - relu
    - conv: 64
    - relu
    - maxpool: 2

    - conv: 128
    - relu
    - conv: 128
    - relu
    - maxpool: 2

    - conv: 256
    - relu
    - conv: 256
    - relu
    - conv: 256
    - relu
    - maxpool: 2

    - conv: 512
    - relu
    - conv: 512
    - relu
    - conv: 512
    - relu
    - maxpool: 2

    - conv: 512
    - relu
    - conv: 512
    - relu
    - conv: 512
    - relu
    - maxpool: 2

    - flatten
    - dense: 4096
    - relu
    - dropout: 0.5
    - dense: 4096
    - relu
    - dropout: 0.5
    - dense: 1000
    - softmax

loss: cross_entropy
optimizer: {name: sgd, lr: 0.01, momentum: 0.9, weight_decay: 5e-4}
schedule: {name: cosine, warmup: 0.05}
train: {epochs: 74, batch_size: 32, accumulate: 8}
