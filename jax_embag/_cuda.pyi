SCRATCH_NEEDS: dict[str, tuple[int, int, int]]
PIECE: int
MAX_LEVELS: int

def registrations() -> dict[str, object]: ...
