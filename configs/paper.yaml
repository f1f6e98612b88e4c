# The paper's experiment, on your copy of MCG-Skin.
run_dir: ../runs/paper

data:
  images: ../data/mcg-skin/images
  masks: ../data/mcg-skin/masks
  source: >-
    get the MCG-Skin dataset from its authors and put its photos in data/mcg-skin/images and its masks
    in data/mcg-skin/masks, or name your folders: make paper IMAGES=DIR MASKS=DIR

split: {seed: 0, train: 100, validation: 100, test: 100}

models:
  rg: {kind: histogram, space: rg}
  cbcr: {kind: histogram, space: cbcr}
  hs: {kind: histogram, space: hs}
  xy: {kind: histogram, space: xy}
  ab: {kind: histogram, space: ab}
  no-rgb: {kind: vote, members: [cbcr, hs, xy, ab], votes: 2}
  no-ycbcr: {kind: vote, members: [rg, hs, xy, ab], votes: 2}
  no-hsv: {kind: vote, members: [rg, cbcr, xy, ab], votes: 2}
  no-xyy: {kind: vote, members: [rg, cbcr, hs, ab], votes: 2}
  no-cielab: {kind: vote, members: [rg, cbcr, hs, xy], votes: 2}
  all: {kind: vote, members: [rg, cbcr, hs, xy, ab], votes: 3}
  # These test two of the paper's claims: the comparison with HS, which depends on hue wrap, and that on superpixels.
  hs-wrap: {kind: histogram, space: hs, wrap_hue: true}
  superpixel: {kind: superpixel}
