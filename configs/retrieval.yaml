# The defaults of task=retrieval: two towers, which find each user's items among all items.
#   distembed train retrieval data.path=ratings.csv data.user=userId data.item=movieId
task: retrieval
model:
  name: two_tower
  embedding_dim: 64
  temperature: 0.2
optimizer:
  tables: {lr: 0.1}
train:
  epochs: 100
  patience: 5
