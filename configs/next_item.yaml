# The defaults of task=next_item: SASRec, which predicts a user's next item from the earlier ones.
#   distembed train next_item data.path=ratings.csv data.user=userId data.item=movieId data.time=timestamp
task: next_item
model:
  name: sasrec
  embedding_dim: 64
  dropout: 0.3
optimizer:
  tables: {lr: 0.1}
  dense: {lr: 0.002}
train:
  epochs: 200
  patience: 10
