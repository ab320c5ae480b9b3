# In the manner of LeNet and AlexNet: 5×5 kernels, overlapping pools and no batch norm.
model:
  input: [32, 32, 3]
  layers:
    - conv: {filters: 32, kernel: 5}
    - relu
    - maxpool: {size: 3, stride: 2}              # 15×15
    - conv: {filters: 64, kernel: 5}
    - relu
    - maxpool: {size: 3, stride: 2}              # 7×7
    - conv: {filters: 64, kernel: 5}
    - relu
    - maxpool: {size: 3, stride: 2}              # 3×3
    - flatten
    - dense: 128
    - relu
    - dense: 10
    - softmax

optimizer: {name: sgd, momentum: 0.9}
