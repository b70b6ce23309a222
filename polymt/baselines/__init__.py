"""Systems without a neural network. Each is a model's folder, with tables in JSON in place of weights."""
