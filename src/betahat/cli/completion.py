"""The command `betahat completion`."""

import click
lazy from click.shell_completion import shell_complete


@click.command("completion", no_args_is_help=True)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]), metavar="SHELL", help="bash, zsh or fish.")
def run_completion_command(shell: str) -> None:
    """Print the shell completion script.

    \b
    Example:
      betahat completion bash >> ~/.bashrc
    """
    root_command = click.get_current_context().find_root().command
    shell_complete(root_command, {}, "betahat", "_BETAHAT_COMPLETE", f"{shell}_source")
