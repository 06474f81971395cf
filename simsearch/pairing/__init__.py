"""Similar rows between two tables or within one: join, pairs and dedupe."""
