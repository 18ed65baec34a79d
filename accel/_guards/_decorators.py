"""Decorators that add nothing to a hook, such as a profiler's, and do not say what they wrap."""

from accel._guards._trust import trust_in


def beneath_decorators(hook: object) -> object:
    """Such a decorator is trusted under no policy, and has an `unwrap`. So the hook that it holds decides."""
    while (entry := trust_in(hook)) and entry.unwrap and not entry.policies:
        hook = entry.unwrap(hook)
    return hook
