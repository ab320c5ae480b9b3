# Fine-tunes a pretrained network on your own images: --set data.path=FOLDER
# The folder holds a folder for each class. For images with masks, add --set data.name=masks.
# The weights are Ross Wightman's ResNet-18, trained on ImageNet ("ResNet strikes back",
# arXiv:2110.00476). For another network, change only those:
# --set model.weights=hf:timm/efficientnet_b0.ra_in1k
name: finetune
seed: 0
backend: auto
precision: mixed

data:
  name: folder
  validation: 0.1  # unless the folder has a val/ of its own
  augment: auto  # for classes, flips and crops; for values, nothing that moves the pixels

# The input and the layers come with the weights. `cnnlab summary --config finetune` shows them.
model:
  weights: hf:timm/resnet18.a1_in1k
  decoder: auto  # for masks, they become the encoder of a U-Net
  new_head: true  # the last layer gets an output for each of your classes, tags or values
  freeze: [stem, block1_*, block2_*]  # edges and textures suit any photograph

loss: auto  # for classes, a cross-entropy in which the rare ones count as much as the common
optimizer:
  name: adamw
  lr: 5e-4
  groups: [{match: head.*, lr_factor: 10}]  # it starts from nothing
schedule: {name: cosine, warmup: 0.15}
train: {epochs: 8, batch_size: 32}

# What differs for masks. A key that you set with --set has the last word.
when:
  masks:
    train.batch_size: 4  # every pixel is a sample, and a few hundred images give few steps
    model.freeze: [stem, block1_*]
    optimizer.lr: 1e-3
    optimizer.groups: [{match: decoder, lr_factor: 20}]  # it starts from nothing, with its head
