"""What a store records of itself: the schema, the identity of a source, and the migration."""
