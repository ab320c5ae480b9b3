# The network of cnn4 on generated pictures of four shapes. It needs no download.
name: shapes
seed: 0
backend: auto
precision: mixed

data:
  name: shapes
  augment: {flip: true}

model:
  input: [32, 32, 3]
  layers:
    - conv: {filters: 32, kernel: 3, padding: same}
    - relu
    - maxpool: 2
    - conv: 64
    - relu
    - maxpool: 2
    - flatten
    - dense: 128
    - relu
    - dense: 4
    - softmax

loss: cross_entropy
optimizer: {name: adam, lr: 7e-4}
schedule: {name: cosine, warmup: 0.3}  # Adam's first steps at the full rate would kill many ReLUs
train: {epochs: 8, batch_size: 128}
