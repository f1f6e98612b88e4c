# Fine-tune the bundled network on your own labelled images. Twenty pairs are enough to start.
run_dir: ../runs/finetune

data:
  images: ../data/ccp/photos
  masks: ../data/ccp/annotations/pixel-level
  skin: 41

split: {train: 0.6, validation: 0.2, test: 0.2}
objective: f1

models:
  mine: {kind: network, init: network}
