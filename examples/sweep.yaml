# splatmerge sweep examples/sweep.yaml --data DATASETS
scenes: [garden]
merge:
  keep: 0.1
  pair_cost: ideas.py:nearest_first
  regulariser: ideas.py:sparse
  params:
    weight: [0, 0.01, 0.1]
seeds: [0, 1]
