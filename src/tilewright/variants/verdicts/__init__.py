"""A compiler's verdict on each variant of a file, from as few compilations as will do."""
