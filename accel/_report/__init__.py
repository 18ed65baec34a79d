"""Why a fast path did not run, and the record from which `status()` is made."""
