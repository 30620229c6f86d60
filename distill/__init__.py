"""`twostroke draft train`: distils a model into a draft head."""
