"""Print docs/commands.md, which contains the `--help` text of every command."""

import click

from skinseg.cli.main import main


def render_reference() -> str:
    """Return the command reference as Markdown."""
    root_context = click.Context(main, info_name="skinseg", terminal_width=110, help_option_names=["-h", "--help"])
    sections = ["# Commands\n\nThis is each command's `--help`, gathered by `make reference`.\n"]
    for name, command in main.commands.items():
        sections.append(f"## {name}\n\n```text\n{command.get_help(click.Context(command, root_context, name))}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(render_reference(), end="")
