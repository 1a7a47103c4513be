"""`python -m tinytk --speed`: times the ops on the card that is present, with nothing but tinygrad."""
