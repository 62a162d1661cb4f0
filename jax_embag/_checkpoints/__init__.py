"""`migrate_tables`, and what `flax.serialization` needs. None of it imports Flax."""
