"""The launchers of split-KV attention, for paged KV caches and for dense calls with few queries."""
