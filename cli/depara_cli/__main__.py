from depara_cli.main import run_process

run_process()
