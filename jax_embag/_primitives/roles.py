"""What a kernel's operands and results hold."""

import enum


class Role(enum.Enum):
    """It fixes an array's shape, and how the array lies on a mesh."""

    TABLE = enum.auto()  # [V, D]
    PER_ID = enum.auto()  # shaped like the ids
    PER_BAG = enum.auto()  # [B]
    POOLED = enum.auto()  # [B, D]
    WINNERS = enum.auto()  # int32 [B, D]: the rank in its bag of the id that gave each maximum
