"""`zoo list`: list the models in the weights manifest."""

from dataclasses import asdict

from zoo.cli.output import print_json, print_table
from zoo.utils.errors import ZooError, format_suggestion
from zoo.weights import manifest

_COLUMN_NAMES = ("Model and weights", "Params", "Mul-adds", "Size", "Top-1", "Data", "Attention", "License", "File")
_NOTES = """
neutral: computes what the plain backbone does until you fine-tune, so the accuracy is the backbone's.
Top-1: on the validation or test split at that size, from {sources}.
A name without a tag selects its first tag, but never a publisher's checkpoint.
bundled: the file is in the package. unpinned: the manifest has no hash for that file.
untested: a publisher's checkpoint, tested only with seeded files in its layout. The score is the publisher's.
timm's other ResNets and mobile networks also accept an attention block, as in cbam_resnet26d.bt_in1k."""


def list_command(pattern: str = "*", /, json: bool = False, trained: bool = False) -> None:
    """List the models, their pretrained weights and their accuracy.

    Args:
        pattern: A glob pattern or a substring of the model name, such as "dca_*".
        json: Print one JSON object per line.
        trained: List only weights whose attention blocks are trained.
    """
    entries = manifest.filter_entries(pattern, trained) or manifest.filter_entries(f"*{pattern}*", trained)
    if not entries:
        hint = format_suggestion(pattern, manifest.list_models(trained=trained))
        raise ZooError(f"No model matches '{pattern}'.{hint}")
    if json:
        for entry in entries:
            print_json(asdict(entry))
        return
    rows: list[tuple[str, ...]] = []
    for previous, entry in zip([entries[0], *entries], entries, strict=False):
        is_new_backbone = previous.attention == "neutral" != entry.attention
        rows += [("",) * len(_COLUMN_NAMES)] * is_new_backbone + [_format_row(entry)]
    print_table(_COLUMN_NAMES, rows)
    print(_NOTES.format(sources=", ".join(sorted({e.accuracy["measured_by"] for e in entries}))))


def _format_file_status(entry: manifest.ManifestEntry) -> str:
    status = "pinned" if entry.is_pinned else "unpinned"
    return {"hub": status, "package": "bundled", "publisher": f"{status}, untested"}[entry.source]


def _format_row(entry: manifest.ManifestEntry) -> tuple[str, ...]:
    return (
        entry.name,
        f"{entry.parameters / 1e6:.{1 if entry.parameters >= 1e6 else 2}f}M" if entry.parameters else "",
        f"{entry.multiply_adds / 1e9:.2f}G" if entry.multiply_adds else "",
        str(entry.preprocessing["size"]),
        f"{entry.accuracy['top1']:.2f}",
        entry.accuracy["dataset"].split()[0],
        entry.attention,
        "none stated" if entry.license in (None, "unknown") else str(entry.license),
        _format_file_status(entry),
    )
