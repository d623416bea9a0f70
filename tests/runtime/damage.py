"""What a full disk or a lost node leaves of a file."""


def _flip_a_bit(whole):
    middle = len(whole) // 2
    return whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]


DAMAGES = {
    "emptied": lambda whole: b"",
    "cut short": lambda whole: whole[: min(1000, len(whole) // 2)],
    "zeroed": lambda whole: bytes(len(whole)),
    "one bit": _flip_a_bit,
}
