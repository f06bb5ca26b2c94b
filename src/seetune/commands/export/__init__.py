"""`seetune export`: a merged model that other programs can load."""
