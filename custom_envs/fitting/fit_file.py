"""A fit as a JSON file. Format 1 had no hidden states, sensors, delay, angles or disturbances."""

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting.form import Form

FORMAT_VERSION = 2
MAX_BYTES = 2**28
SETTINGS = "u_min", "u_max", "u_nominal", "x0_mean", "x0_std", "state_names", "action_names"

Content = dict[str, Any]


def write(path: str | PathLike[str], fit: Any) -> None:
    content = {"format_version": FORMAT_VERSION, **asdict(fit)}
    content["sample"] = np.where(np.isnan(fit.sample), None, fit.sample)
    file = Path(path).expanduser()
    partial = file.with_name(f"{file.name}.partial")
    try:
        partial.write_text(json.dumps(content, default=np.ndarray.tolist) + "\n")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | PathLike[str]) -> Content:
    """The fields of a `FittedSystem`, with those of its `logged` in place of that."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is above the limit of {MAX_BYTES:,} bytes")
        return _checked(_migrated(json.loads(file.read_bytes())))
    except KeyError as error:
        raise ValueError(f"cannot read the fit {file}: it has no {error}") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot read the fit {file}: {error}") from error


def _migrated(content: Content) -> Content:
    if content["format_version"] not in (1, FORMAT_VERSION):
        raise ValueError(f"its format_version is not {FORMAT_VERSION}: upgrade ticks-to-flows")
    if content["format_version"] == 1:
        form = content["form"]
        form["angles"] = []
        content |= {"delay": 0, "persistence": [], "constant_errors": form["size"]}
        content["sensor_noise"] = [0] * len(form["centre"])
        content["doubts"] = [0] * len(form["action_centre"])
    return content


def _checked(content: Content) -> Content:
    def arrays(part: Content, keys: str, *shape: int) -> dict[str, Array]:
        found = {key: checks.real_array(key, part[key]) for key in keys.split()}
        for key in (key for key in found if found[key].shape != shape):
            raise ValueError(f"its {key} must have shape {shape}, got {found[key].shape}")
        return found

    stored = content["form"]
    logged = content["logged"]
    n = len(stored["centre"])
    d, m, k = (len(content[key]) for key in ("errors", "doubts", "persistence"))
    form = Form(
        **arrays(stored, "centre size low high", n),
        **arrays(stored, "action_centre action_size", m + k),
        drift_degree=checks.integer("drift_degree", stored["drift_degree"], 1, 9),
        gain_degree=checks.integer("gain_degree", stored["gain_degree"], 0, 9),
        angles=tuple(
            (
                checks.integer("an angle", index, 0, d - 1),
                checks.number("a period", period, positive=True),
            )
            for index, period in stored["angles"]
        ),
    )
    return {
        "form": form,
        **arrays(content, "weights", form.count, n),
        **arrays(content, "sigma", n, n),
        **arrays(content, "errors constant_errors sensor_noise", d),
        **arrays(content, "doubts", m),
        **arrays(content, "persistence", k),
        **{key: checks.number(key, content[key]) for key in ("delay", "horizon")},
        "settings": {key: content["settings"][key] for key in SETTINGS},
        "logged": {
            **arrays(logged, "axes", d, 2 * d),
            **arrays(logged, "extent", 2, 2 * d),
            "defaults": {key: logged["defaults"][key] for key in ("dt", "T", "exp_noise")},
        },
        "sample": np.array(content["sample"], float).reshape(-1, 1 + 2 * d),
    }
