"""Short hashes that match a result to its inputs."""

import hashlib
import json


def compute_digest(*values: object) -> str:
    """Return 20 hex digits for `values`. Only JSON values are accepted, so no digest depends on a Python name."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]
