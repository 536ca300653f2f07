from betahat.cli import run_cli_process

run_cli_process()
