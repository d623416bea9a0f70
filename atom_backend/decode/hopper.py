from atom_backend.decode.call import DecodeCall
from atom_backend.decode.plan import DecodePlan


def can_serve(call: DecodeCall) -> bool:
    return False


def launch(call: DecodeCall, plan: DecodePlan) -> None:
    raise NotImplementedError
