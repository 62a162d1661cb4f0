"""`migrate_tables`, and the handlers for `flax.serialization`. Neither imports Flax."""
