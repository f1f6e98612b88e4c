# Alternatives for the two settings that the paper does not specify: hue wrap (from compare.yaml) and 2 votes of 5.
extends: compare.yaml
run_dir: ../runs/ablations

models:
  all-2: {kind: vote, members: [rg, cbcr, hs, xy, ab], votes: 2}
