# The defaults of task=regression: predict a number, such as a rating.
#   distembed train regression data.path=ratings.csv data.label=rating
task: regression
model:
  name: dcn
  init_range: 0.01
optimizer:
  tables: {lr: 0.1, options: {weight_decay: 0.0003}}
