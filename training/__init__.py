"""The step and loop that training and merging share, and what a run writes."""
