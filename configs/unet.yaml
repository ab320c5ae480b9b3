# A small U-Net (Ronneberger, Fischer and Brox, 2015) that gives each pixel of a picture its class.
# The pictures are generated, with a background and four shapes, so it needs no download.
name: unet
seed: 0
backend: auto
precision: mixed

data:
  name: shapes
  targets: masks
  augment: {flip: true, flip_vertical: true}

# Each concat sets a map beside what the smaller ones make of it. The small maps see the whole shape
# and know what it is. The large ones know exactly where its edge runs.
model:
  input: [32, 32, 3]
  layers:
    - conv: {filters: 32, bias: false}
    - batchnorm
    - relu
    - concat:
        - []
        - - maxpool: 2                           # 16×16
          - conv: {filters: 64, bias: false}
          - batchnorm
          - relu
          - concat:
              - []
              - - maxpool: 2                     # 8×8
                - repeat:
                    times: 3
                    layers: [{conv: {filters: 128, bias: false}}, batchnorm, relu]
                - conv_transpose: 64             # 16×16 again
          - conv: {filters: 64, bias: false}
          - batchnorm
          - relu
          - conv_transpose: 32                   # 32×32 again
    - conv: {filters: 32, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 5, kernel: 1}              # each pixel's scores
    - softmax

loss: cross_entropy
optimizer: {name: adam, lr: 5e-3}
schedule: {name: cosine, warmup: 0.05}
train: {epochs: 2, batch_size: 32}
