"""The bounds on what a worker keeps in order to compute the user's side once. The planner counts on them."""

MOST_PREPARED = 4  # Sets of shared inputs, for each model.
MOST_SPLIT_BYTES = 8 << 20  # Copies of split weights, for each set.
