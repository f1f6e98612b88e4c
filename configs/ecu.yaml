# The paper's experiment on ECU (Phung, Bouzerdoum and Chai, TPAMI 2005), in the layout of Skinny's `dataset` directory.
extends: paper.yaml
run_dir: ../runs/ecu

data:
  name: ECU
  images: ../data/ecu/org/features
  masks: ../data/ecu/org/labels
  mask_orientation: stored  # one image has an EXIF rotation, and its mask matches the unrotated pixels
  source: >-
    ECU is for research use. Get it from its authors, or from the folder `dataset` of github.com/ttarasiewicz/Skinny,
    and name that folder: make paper-ecu ECU=DIR
