"""`zoo export`: export a model to ONNX, OpenVINO, torch.export or ExecuTorch."""

from zoo.deploy.export import ExportPrecision, export


def export_command(
    model: str,
    out: str,
    overwrite: bool = False,
    standalone: bool = False,
    precision: ExportPrecision = "fp32",
    calibration: str | None = None,
) -> None:
    """Export a network for deployment, with its labels and preprocessing, and verify it.

    Args:
        model: A model name, a saved model directory or a Hub repository.
        out: The output file: .onnx, .xml (OpenVINO, with a .bin file), .pt2 (torch.export) or .pte (ExecuTorch).
        overwrite: Replace the file if it exists.
        standalone: For .onnx: accept one uint8 image of any size, and return calibrated predictions.
        precision: For .onnx and .xml: fp16 stores the weights in half the size, and int8 quantizes the backbone.
        calibration: A directory of representative images, for int8 calibration.
    """
    error = export(model, out, overwrite, standalone, precision=precision, calibration=calibration)
    print(f"Wrote {out}. On the verification images, its relative error is {error:.1e} or less.")
