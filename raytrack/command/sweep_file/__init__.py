"""Read W&B's sweep file, and work out which trials it asks for."""
