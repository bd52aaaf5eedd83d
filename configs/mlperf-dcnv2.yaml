# The model and table sizes of MLPerf's DLRM-DCNv2, on a generated click log of the same shape.
# Its tables take 97 GiB. Plan it anywhere, or train it with fewer rows:
#   distembed plan mlperf-dcnv2
#   distembed train mlperf-dcnv2 data.generated.max_rows=10000 data.generated.samples=20000 train.batch_size=256
data:
  test_fraction: 0.02
  validation_fraction: 0.02
  generated:
    samples: 100_000_000
    dense: 13
    rows: [40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
           2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36]
    ids_per_sample: [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
    ragged: false
model:
  name: dcn
  embedding_dim: 128
  pooling: sum
  init_range: null
  linear: false
  bottom: [512, 256]
  cross_layers: 3
  cross_rank: 512
  top: [1024, 1024, 512, 256]
optimizer:
  tables: {name: Adagrad, lr: 0.005}
  dense: {name: Adagrad, lr: 0.005}
train:
  epochs: 1
  batch_size: 65536
topology:  # what `distembed plan` plans for; training detects its own
  world_size: 8
  local_world_size: 8
  device_memory: 80GiB
