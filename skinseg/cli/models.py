"""`skinseg models`: lists and describes models."""

import click

from skinseg.text_tables import escape_unprintable, format_table


@click.command(epilog="Example: skinseg models runs/ccp/tuned.npz:hs")
@click.argument("model", metavar="[M]", required=False)
def models(model: str | None) -> None:
    """List the bundled models, or describe one model.

    M is the name of a bundled model, or FILE.npz[:NAME].
    """
    from skinseg.models.loading import describe_model, format_settings
    from skinseg.models.model_files import BUNDLED_MODELS

    if model is None:
        entries = [describe_model(name) for name in BUNDLED_MODELS]
        rows = [
            [
                entry["name"] + " (default)" * (entry is entries[0]),
                entry["kind"],
                entry["about"],
                f"{entry['bytes'] / 1e6:.1f} MB",
            ]
            for entry in entries
        ]
        click.echo(format_table(["model", "kind", "about", "size"], rows, text_column_count=3))
        return
    entry = describe_model(model)
    fields = {
        "name": entry["name"],
        "kind": entry["kind"],
        "about": entry.get("about"),
        "trained on": entry.get("credit"),
        "tuned values": format_settings(entry["values"]),
        "clean-up": format_settings(entry["cleanup"]),
        "also in file": ", ".join(entry["others"]),
    }
    for label, text in fields.items():
        if text:
            click.echo(escape_unprintable(f"{label + ':':14}{text}"))
