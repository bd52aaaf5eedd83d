# Criteo click logs: a label, 13 counts and 26 hashed categories a row.
#   distembed train criteo data.path=train.txt --nproc 8
data:
  format: criteo
  min_count: 2
  max_vocabulary: 100000
model:
  bottom: [512, 256, 64]
  top: [512, 256]
optimizer:
  tables: {lr: 0.02}
train:
  epochs: 2
