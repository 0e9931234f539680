"""Tables, CSV and JSON, from plain records."""
