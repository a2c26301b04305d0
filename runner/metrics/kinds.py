"""A step has at most one line of each kind, in this order."""

KINDS = ("train", "val", "test", "other")


def kind_of(name: str) -> str:
    prefix = name.partition("/")[0]
    return "train" if prefix == "perf" else prefix if prefix in KINDS else "other"
