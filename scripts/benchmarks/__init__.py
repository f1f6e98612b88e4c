"""`make bench`: the speed of each interface relative to a baseline and a lower bound measured in the same run."""
