"""Users' data as batches: structures, tables, loaders, shards, groups and row hashes."""
