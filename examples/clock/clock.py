"""The reward of the last stage: the right time on a 24-hour clock, and nothing else."""


def reward(record: dict[str, str], completion: str) -> float:
    return 0.5 * (record["time"] in completion) + 0.5 * (completion.strip() == record["time"])
