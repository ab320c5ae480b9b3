# Strided convolutions, on maps whose odd sides leave a part of a tile over.
model:
  input: [45, 45, 3]
  layers:
    - conv: {filters: 32, stride: 2, padding: 1, bias: false}     # 23×23
    - batchnorm
    - leaky_relu
    - conv: {filters: 32, bias: false}
    - batchnorm
    - leaky_relu
    - conv: {filters: 64, stride: 2, padding: 0, bias: false}     # 11×11
    - batchnorm
    - leaky_relu
    - conv: {filters: 128, stride: 2, padding: 0, bias: false}    # 5×5
    - batchnorm
    - leaky_relu
    - avgpool: {size: 3, stride: 2}                               # 2×2
    - flatten
    - dense: 10
    - softmax

optimizer: adam
