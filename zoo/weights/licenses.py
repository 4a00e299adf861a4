"""The rules for publishing a model under another license than that of its initial weights."""

from dataclasses import replace
from typing import Any

from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.weights.spec import UNKNOWN_LICENSE, ModelSpec

_PERMISSIVE_LICENSES = frozenset(
    {"apache-2.0", "mit", "isc", "zlib", "bsl-1.0", "unlicense", "wtfpl", "cc0-1.0", "pddl"}
    | {"bsd", "bsd-2-clause", "bsd-3-clause", "bsd-3-clause-clear"}
    | {f"cc-by-{version}" for version in ("2.0", "2.5", "3.0", "4.0")}
)
"""The Hub's identifiers of licenses that allow other terms for a derived work."""


def is_custom_license(name: str | None) -> bool:
    """Return whether `name`, from timm's configs, is a publisher's own license, which a Hub card calls `other`."""
    standard_names = (None, UNKNOWN_LICENSE, "other", "gemma", *_PERMISSIVE_LICENSES)
    return name not in standard_names and not str(name).startswith(("cc-", "gpl-", "lgpl-", "agpl-"))


def get_license_metadata(spec: ModelSpec) -> dict[str, Any]:
    """Return the license fields of the model card's metadata for `spec`."""
    if spec.license != "other" or not is_custom_license(spec.base_license):
        return {"license": spec.license}
    link = spec.base_model and f"https://huggingface.co/{spec.base_model}"
    return {"license": "other", "license_name": spec.base_license, "license_link": link}


def relicense_spec(spec: ModelSpec, license: str | None, origin: str) -> ModelSpec:
    """Return `spec` under `license`. Log a warning if the right to change its license is uncertain.

    Args:
        spec: The model, with the license that it inherited.
        license: The Hub identifier of the new license, or None to keep the inherited one.
        origin: Where `license` was set, for messages.

    Raises:
        ZooError: The license of the pretrained weights has restrictions that `license` may lack.
    """
    if license in (None, spec.license):
        return spec
    relicensed = replace(spec, license=license, base_license=spec.pretrained_license)
    base_license, source = relicensed.base_license, spec.base_model or "its pretrained weights"
    is_restricted = base_license not in (None, UNKNOWN_LICENSE, "other", *_PERMISSIVE_LICENSES)
    stays_noncommercial = base_license == "cc-by-nc-4.0" and license in ("cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0")
    if is_restricted and license not in (base_license, "other") and not stays_noncommercial:
        remedy = "Omit the license" if is_custom_license(base_license) else f"Pass --license {base_license}"
        raise ZooError(
            f"The license {license} ({origin}) would replace {base_license}, which the model inherits from {source}. "
            f"{remedy}. If its authors granted you other terms, pass --license other, and state "
            "them in the card."
        )
    for inherited in (base_license, spec.license):
        if inherited not in (None, license, *_PERMISSIVE_LICENSES) and license != UNKNOWN_LICENSE:
            terms = "with no stated license" if inherited == UNKNOWN_LICENSE else f"under the license {inherited}"
            log.warning(
                "Publishing under %s (%s) a model that derives from weights %s. This needs their owner's permission.",
                *(license, origin, terms),
            )
            break
    return relicensed
