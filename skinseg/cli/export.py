"""`skinseg export`: writes a network as a standalone ONNX file."""

import click


@click.command(epilog="Example: skinseg export -o skin.onnx")
@click.argument("model", required=False)
@click.option("-o", "--out", "output_path", metavar="FILE.onnx", required=True, help="Write the network to this file.")
@click.option("--overwrite", is_flag=True, help="Also replace a file that is not an unmodified export of this model.")
def export(model: str | None, output_path: str, overwrite: bool) -> None:
    """Write a network as one ONNX file, for GPUs, browsers and phones.

    MODEL is either network (the default) or FILE.npz[:NAME].
    """
    from skinseg.io.overwrite import OutputGuard, check_not_inputs
    from skinseg.io.streams import is_stream
    from skinseg.models.loading import load_model
    from skinseg.models.model_files import find_model
    from skinseg.models.network.export import build_standalone_graph

    check_not_inputs([output_path], [find_model(model)[0].path])
    if not (output_path.lower().endswith(".onnx") or is_stream(output_path)):
        raise click.BadParameter(f"only ONNX is exported, so '{output_path}' must end in .onnx", param_hint="-o")
    model_data = load_model(model).data
    guard = OutputGuard("onnx", [model_data.digest], overwrite=overwrite, is_explicit_path=True)
    guard.write_file(output_path, build_standalone_graph(model_data), "onnx")
