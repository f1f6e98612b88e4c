# The recipe of the bundled `network-large`. config.py describes each key.
seed: 0

sources:
  # In the data directory, as images.csv lists them.
  ccp: {labels: ccp, max_size: 680, weight: 34}
  fasseg: {labels: fasseg, weight: 3}
  hgr: {labels: hgr, weight: 4}
  close-ups: {labels: all-skin, quality: 92, weight: 3}
  no-people: {labels: no-skin, weight: 8}
  people: {weight: 10}
  # In public repositories, as repository_images.csv lists them.
  fasseg-parts:
    repository: massimomauro/FASSEG-repository
    commit: 7817f332b68decc858c9e741f8c0b366b9e0289c
    labels: fasseg-parts
    weight: 4
  fairface-1:
    {repository: thlaiquid-ai/demographic-test-images, commit: 3225e93be7349143e5496eda971c65969efe7c35, weight: 3}
  fairface-2:
    {repository: sfc-gh-amgupta/agent_commerce, commit: e3b8a7c30870aee90e4665110495585eb304222e, weight: 1}
  pixabay:
    {repository: Hossein88-eng/gender-classification-doe, commit: c25b8140b15638387f29ac8abac82d4e12d06929, weight: 7}
  congress:
    {repository: unitedstates/images, commit: aec3e4a88af843b282c0576f420b930f6a9a46ad, weight: 2}
  pexels:
    {repository: make-j64/people_segmentation, commit: b2f942b6aa09e84e2116fcee6a5f160c2992d1b4, weight: 6}
  oi-pets:
    {repository: didikid3/openimage_data, commit: 5b69a0b1a22c6e18ad734d1999c45ccf8842dac9, max_size: 416, weight: 3}
real_beard_weight: 9
drawn_beard_weight: 5

labeller_commit: cb41d47
base_commit: 8b207bf
encoder: vit_small_patch14_reg4_dinov2.lvd142m
crop_size: 252
batch_size: 4
steps: 2300
hard_crop_start_step: 901
learning_rate: 3.0e-3
input_size: 392
logit_threshold: -0.5
