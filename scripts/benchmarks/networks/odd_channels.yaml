# No count of channels here is a multiple of 8 or 16, so each leaves its last vector partly empty.
model:
  input: [28, 28, 1]
  layers:
    - conv: 20
    - relu
    - conv: 50
    - relu
    - maxpool: 2                                 # 14×14
    - dropout: 0.25
    - conv: 70
    - relu
    - maxpool: 2                                 # 7×7
    - conv: 100
    - relu
    - maxpool: 2                                 # 3×3
    - flatten
    - dense: 150
    - relu
    - dropout: 0.5
    - dense: 10
    - softmax

optimizer: adam
