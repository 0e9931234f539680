"""The types that every layer shares: element types, signatures, programs and errors."""
