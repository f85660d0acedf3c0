"""Device groups: where each shard is looked up, and how the parts become one answer."""
