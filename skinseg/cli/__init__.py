"""The command line, the only package that prints or exits. Commands import lazily, so that `--help` starts quickly."""
