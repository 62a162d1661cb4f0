SCRATCH_NEEDS: dict[str, tuple[int, int]]
FIXED_SCRATCH_BYTES: int
PIECE: int
MAX_LEVELS: int

def registrations() -> dict[str, object]: ...
