"""From a file to an oriented array to a tensor, the same for training and prediction."""
