def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


class Digits:
    def step(self, reply):
        return "more", sum(map(str.isdigit, reply)), False
