"""The writer's side of overlays, which hold the changed rows that lookups read."""
