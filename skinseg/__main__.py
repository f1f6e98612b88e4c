from skinseg.cli.main import run

run()
