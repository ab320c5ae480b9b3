# The shipped U-Net at half its width, but for the last two convolutions. Narrow layers do little
# arithmetic for each value that they move, so this one is limited by memory.
model:
  input: [32, 32, 3]
  layers:
    - conv: {filters: 16, bias: false}
    - batchnorm
    - relu
    - concat:
        - []
        - - maxpool: 2                           # 16×16
          - conv: {filters: 32, bias: false}
          - batchnorm
          - relu
          - concat:
              - []
              - - maxpool: 2                     # 8×8
                - repeat:
                    times: 3
                    layers: [{conv: {filters: 64, bias: false}}, batchnorm, relu]
                - conv_transpose: 32             # 16×16 again
          - conv: {filters: 32, bias: false}
          - batchnorm
          - relu
          - conv_transpose: 16                   # 32×32 again
    - conv: {filters: 32, bias: false}
    - batchnorm
    - relu
    - conv: {filters: 5, kernel: 1}              # each pixel's scores
    - softmax

loss: cross_entropy
optimizer: {name: adam, lr: 5e-3}
