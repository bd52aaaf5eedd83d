# The defaults of task=regression: predict a number, such as a rating.
#   distembed train regression data.path=ratings.csv data.label=rating
task: regression
