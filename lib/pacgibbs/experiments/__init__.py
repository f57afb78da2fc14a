"""From descriptions of runs to stored records, and from records to tables."""
