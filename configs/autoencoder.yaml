# Squeezes a generated picture's 3,072 values through 128, and learns to draw it again from those.
# It needs no download, and no labels.
name: autoencoder
seed: 0
backend: auto
precision: mixed

data:
  name: shapes
  targets: inputs

model:
  input: [32, 32, 3]
  layers:
    # The encoder
    - conv: {filters: 32, stride: 2, padding: 1}              # 16×16
    - relu
    - conv: {filters: 32, stride: 2, padding: 1}              # 8×8
    - relu
    - conv: {filters: 8, stride: 2, padding: 1, name: code}   # 4×4×8
    # The decoder
    - conv_transpose: 32                                      # 8×8
    - relu
    - upsample: 2                                             # 16×16
    - conv: 32
    - relu
    - conv_transpose: {filters: 3, kernel: 4, padding: 1, init: glorot}
    - sigmoid                                                 # pixels run from 0 to 1

loss: mse
optimizer: {name: adam, lr: 2e-3}
schedule: {name: cosine, warmup: 0.05}
train: {epochs: 6, batch_size: 32}
