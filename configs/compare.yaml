# The paper's models, with hue-wrapped HS, Bayes and superpixel models for comparison, on the split of ccp.yaml.
extends: ccp.yaml
run_dir: ../runs/compare

models:
  hs-wrap: {kind: histogram, space: hs, wrap_hue: true}
  bayes: {kind: bayes, space: rgb}
  superpixel: {kind: superpixel}
