"""What an author writes. It checks each call, records tile-level statements, and knows no target."""
