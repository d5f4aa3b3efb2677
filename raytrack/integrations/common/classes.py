"""Tell what an object is without importing its class, whose library may be absent or come under two names."""


def is_a(instance: object, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(instance).__mro__)


def comes_from(instance: object, package: str) -> bool:
    """Whether its class, or a base of that, is defined in a module whose name begins with ``package``."""
    return any(kind.__module__.startswith(package) for kind in type(instance).__mro__)
