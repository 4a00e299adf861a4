"""`zoo push`: publish a saved model to the Hugging Face Hub."""

from zoo.classifier.model import load
from zoo.cli.output import print_table
from zoo.weights.resolver import find_model_directory
from zoo.weights.serialization import CARD_FILE, read_card


def push_command(
    model: str,
    repo: str,
    /,
    public: bool = False,
    license: str | None = None,
    message: str = "Upload model",
    dry_run: bool = False,
) -> None:
    """Publish a saved model to the Hugging Face Hub, in one commit.

    Args:
        model: The saved model directory.
        repo: The repository ID, as user/name.
        public: Make a new repository public, or allow an existing public one.
        license: A Hub license identifier. Defaults to the one set in your card, or that of the pretrained weights.
        message: The commit message.
        dry_run: Show what would be uploaded, and upload nothing.
    """
    directory = find_model_directory(model)
    card = read_card(directory) if directory else None
    upload = load(model).push_to_hub(repo, not public, None, message, license, card, dry_run)
    if upload is None:
        return
    print_table(("File", "Bytes"), ((name, f"{len(data):,}") for name, data in upload.files.items()))
    if dry_run:
        print(f"\n{upload.files[CARD_FILE].decode()}")
        print(f"Nothing was sent. {repo} would be {'public' if public else 'private'}.")
    else:
        print(f'Published. Load it with zoo.load("{repo}@{upload.commit}")')
