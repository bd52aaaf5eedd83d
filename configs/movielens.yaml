# MovieLens, any edition: will this user rate this movie 4 or more?
#   distembed train movielens data.path=ml-1m
data:
  format: movielens
  positive_from: 4
  min_count: 2  # users and movies seen once train the row that unseen ones get
