# MovieTweetings (Dooms, De Pessemier and Martens, 2013): will this user rate this movie 8 or more?
#   distembed train movietweetings data.path=FOLDER_WITH_ratings.dat_AND_movies.dat
data:
  format: movietweetings
  positive_from: 8
  min_count: 2  # users and movies seen once train the row that unseen ones get
