# The run that the bundled `paper` model comes from: CCP, on a fixed split.
extends: ccp.yaml
run_dir: ../runs/paper-model

split: {train: paper-model/train.txt, validation: paper-model/validation.txt, test: paper-model/test.txt}
